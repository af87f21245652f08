"""Long work with tools of its own, graded on the state that the agent leaves behind."""
