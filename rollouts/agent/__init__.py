"""The episode loop, with its harnesses, tools, and the gateway for outside agents."""
