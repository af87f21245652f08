"""`rollover check`."""
