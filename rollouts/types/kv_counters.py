"""What KV retention has saved, and what it has cost."""

from msgspec import Struct


class KvCounters(Struct):
    hit_tokens: int = 0
    """Context whose KV was found, on the device or outside it."""
    recomputed_tokens: int = 0
    """Context whose KV a trajectory had before, and had to compute again."""
    written_back_bytes: int = 0
    restored_bytes: int = 0
    prefetched_bytes: int = 0
    """The part of the restored bytes that was read before a step needed it."""
