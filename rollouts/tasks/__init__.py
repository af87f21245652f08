"""Task sources: users' files, their rows, and the bundles of synthesized tasks."""
