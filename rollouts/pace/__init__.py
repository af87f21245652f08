"""Where a run's time goes, and what each trajectory waits on. No decision depends on it."""
