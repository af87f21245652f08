"""A personal assistant: mail, calendar, chat and notes, over several simulated days."""
