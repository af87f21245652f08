"""Seeded generators of assignments. A task depends on its order alone."""
