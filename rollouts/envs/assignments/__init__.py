"""Assignments: long tasks with their own tools, graded on the state that the agent leaves."""
