"""How a device's memory has been divided between the engines and the trainer."""

from msgspec import Struct


class MemoryPlan(Struct, frozen=True, kw_only=True):
    kv_bytes: int
    """The size of each engine's KV cache."""
    max_batch: int
    micro_batch_tokens: int
    activation_tokens: int
    """How many tokens' activations fit in the trainer. Past that, it recomputes them."""
    trainable_tokens: int
    """The longest sequence that fits in the trainer when it recomputes activations."""
    engine_leaves: bool
    """Whether engines free their weights and KV caches for a colocated update."""
    trainer_leaves: bool
    """Whether the trainer is offloaded to host memory between updates."""
