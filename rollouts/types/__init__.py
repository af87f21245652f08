"""The records that cross between packages. Importing them loads neither torch nor Ray."""
