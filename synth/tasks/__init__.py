"""Writers of tasks, the gates that they must pass, and the sampling of their subjects."""
