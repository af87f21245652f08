"""Counters of what keeping KV between turns has saved and cost."""

from msgspec import Struct


class KvCounters(Struct):
    hit_tokens: int = 0
    """Context tokens whose KV was cached, on the device or outside it."""
    recomputed_tokens: int = 0
    """Context tokens whose KV a trajectory once had, and had to compute again."""
    written_back_bytes: int = 0
    restored_bytes: int = 0
    prefetched_bytes: int = 0
    """The part of the restored bytes that was read before a step needed it."""
