"""What stands between the model and a task: system prompt, tools, and how calls are written."""
