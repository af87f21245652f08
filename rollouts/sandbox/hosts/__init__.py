"""Child processes that run users' environments, rewards and tools, and can be killed."""
