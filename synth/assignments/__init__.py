"""Seeded generators of assignments. A task depends only on its `AssignmentOrder`."""
