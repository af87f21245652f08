"""What can be done again from a stored run. Nothing here changes the run."""
