"""Local teacher models: loaded on demand, and kept in an LRU cache within a limit of host memory.

Only one teacher is on the device at a time, and only while it scores.
"""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollouts.base.errors import InputError
from rollouts.config.schema import Config
from rollouts.models.fusion import FUSED_DEVICES
from rollouts.models.loading import HOST, chosen_dtype, load_model, load_tokenizer
from rollouts.models.memory_plan import MICRO_BATCH_TOKENS
from rollouts.trainer.objectives import supervised
from rollouts.trainer.passes import Passes, nesting_of
from rollouts.trainer.speedups import speed_up
from rollouts.trainer.tree_model import TreeModel
from rollouts.types.examples import Example


class TeacherCache:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.loaded: dict[str, TreeModel] = {}
        """The teachers in memory, by name, least recently used first."""
        self._config, self._device = config, device
        self._sizes: dict[str, int] = {}

    def examine(self, name: str, folder: Path, student_tokenizer: Any, max_context: int) -> None:
        """Raise `InputError` if the model cannot teach this student. No weights are read."""
        theirs, ours = load_tokenizer(folder).get_vocab(), student_tokenizer.get_vocab()
        if unlike := {token for token, _ in theirs.items() ^ ours.items()}:
            raise InputError(
                f"{name} has another vocabulary than the student: they differ in {len(unlike):,} "
                f"tokens, such as {min(unlike)!r}. Use a teacher with the student's tokenizer."
            )
        try:
            with torch.device("meta"):
                meta_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        except (OSError, ValueError) as error:
            raise InputError(f"{name} is no causal language model: {error!s:.200}") from error
        limit = getattr(meta_model.config, "max_position_embeddings", None) or max_context
        if limit < max_context:
            raise InputError(f"{name} reads {limit:,} tokens. Set sampling.max_context to that.")
        size = self._sizes[name] = meta_model.num_parameters() * torch.float32.itemsize
        if size > self._config.distill.memory_bytes:
            raise InputError(
                f"{name} takes {size:,} bytes. Raise distill.memory_bytes, or put it behind a "
                "server and give its url."
            )

    def load(self, name: str, folder: Path) -> None:
        room = self._config.distill.memory_bytes - self._sizes[name]
        while sum(map(self._sizes.__getitem__, self.loaded)) > room:
            del self.loaded[next(iter(self.loaded))]
            gc.collect()
        teacher, train = TreeModel.probed(load_model(folder, self._device)), self._config.train
        teacher.dtype = chosen_dtype(train.dtype, self._device)
        if train.fused and self._device.type in FUSED_DEVICES and teacher.dtype == torch.bfloat16:
            speed_up(teacher, compiles=False)
        self.loaded[name] = teacher.to(HOST)

    @torch.no_grad()
    def score(self, name: str, examples: Sequence[Example]) -> list[list[float]]:
        teacher = self.loaded[name] = self.loaded.pop(name).to(self._device)
        # A family's models pad their vocabulary to different sizes, with ids that mean nothing.
        last = teacher.model.config.get_text_config().vocab_size - 1
        sizes = [len(each.targets) for each in examples]
        passes = Passes(teacher, self._config.sampling.temperature, supervised, sum(sizes))
        limit = self._config.train.micro_batch_tokens or MICRO_BATCH_TOKENS[self._device.type]
        for tree in teacher.pack(examples, limit):
            for ids in (ids for e in tree.walk() for ids in (e.tokens, e.targets[1])):
                ids.clip(max=last, out=ids)
            passes.run(tree, nesting_of(tree.children), {})
        teacher.to(HOST)
        return [part.tolist() for part in passes.logprobs.split(sizes)]
