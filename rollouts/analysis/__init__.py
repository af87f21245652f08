"""The commands that inspect a config or a run: check, status, report, replay and simulate."""
