"""`rollover replay`: repeats parts of a stored run. Nothing here changes the run."""
