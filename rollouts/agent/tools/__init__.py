"""The tools that a harness offers, and how they are described and called."""
