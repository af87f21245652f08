"""The concept graph: its explorers, its store and its export."""
