"""What the supervised cold start learns from: scripted solvers, chat files and stored runs."""
