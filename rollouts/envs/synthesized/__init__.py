"""The built-in environments of tasks that are synthesized from a graph."""
