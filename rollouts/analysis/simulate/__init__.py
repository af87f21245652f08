"""`rollover simulate`."""
