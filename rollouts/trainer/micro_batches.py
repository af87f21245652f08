"""The trainer's micro-batch sizes, and how they shrink when it runs out of memory."""

from typing import NamedTuple

from rollouts.base.errors import RunError
from rollouts.config.schema import TrainConfig

MIN_TOKENS = 512


class MicroBatches(NamedTuple):
    tokens: int
    activation_tokens: int
    """A tree with more tokens than this, trunks included, uses activation checkpointing."""
    is_forced: bool = False
    """Memory has run out, so the config's larger sizes no longer count."""

    def within(self, config: TrainConfig) -> "MicroBatches":
        if self.is_forced:
            return self._replace(tokens=min(self.tokens, config.micro_batch_tokens or self.tokens))
        kept = {None: self.activation_tokens, True: 0, False: 2**62}
        return MicroBatches(
            config.micro_batch_tokens or self.tokens, kept[config.activation_checkpointing]
        )

    def smaller(self, longest: int) -> "MicroBatches":
        """The sizes to try after an OOM. Raises `RunError` if one checkpointed sequence failed."""
        if (self.tokens, self.activation_tokens) == (1, 0):
            raise RunError(
                f"the trainer has no memory for even one sequence of {longest:,} tokens. Resume "
                f"with --set sampling.max_context={longest * 3 // 4} or less: tokens past that "
                "are left out of the loss."
            )
        tokens = min(self.tokens, self.activation_tokens or self.tokens) // 2
        if tokens < MIN_TOKENS:
            return MicroBatches(1, 0, True)
        return MicroBatches(tokens, min(tokens, self.activation_tokens), True)

    def notice(self) -> str:
        size = f"micro-batches of {self.tokens:,} tokens" if self.tokens > 1 else "single sequences"
        return f"ran out of memory, and goes on with {size}"


class OutOfMemory(RunError):
    """One of several ranks ran out of memory. New ranks must retry with the sizes in `args[0]`."""
