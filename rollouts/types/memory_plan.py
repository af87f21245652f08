"""How a device's memory has been divided between the engines and the trainer."""

from msgspec import Struct


class MemoryPlan(Struct, frozen=True, kw_only=True):
    kv_bytes: int
    """Of each engine's pool."""
    max_batch: int
    micro_batch_tokens: int
    activation_tokens: int
    """The trainer has room for the activations of this many. Past that, it recomputes them."""
    trainable_tokens: int
    """The longest sequence that it then has room for."""
    engine_leaves: bool
    """For a colocated update, engines give up their weights and pools."""
    trainer_leaves: bool
    """Between updates, the trainer waits in host memory."""
