"""The part of a run's driver that needs no Ray: preparation, the coordinator, and metrics."""
