"""Everything between a task and new weights. Nothing here knows of Ray.

Its public API is the `__all__` of `rollouts.runs`, `rollouts.live` and `rollouts.testing`.
"""
