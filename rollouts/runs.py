"""Reads a stored run from Python, during it or after. This module is public.

Both functions stream, so memory does not grow with the run. Neither imports torch or Ray.
"""

from rollouts.base.errors import InputError
from rollouts.store.trajectories import read_batches, read_trajectories
from rollouts.types.trajectory import Batch, Message, Trajectory

__all__ = ["Batch", "InputError", "Message", "Trajectory", "read_batches", "read_trajectories"]
