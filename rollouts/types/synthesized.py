"""A synthesized task, as it stands in a file and in a run."""

from typing import Literal, get_args

import msgspec
from msgspec import Struct

from rollouts.types.tasks import Task

TaskType = Literal[
    "search", "bridge", "mention", "browse", "compare", "aggregate", "repair", "written", "navigate"
]
AssignmentType = Literal["kernel", "assistant", "research", "web"]
ASSIGNMENT_TYPES: tuple[AssignmentType, ...] = get_args(AssignmentType)
FORMS: dict[AssignmentType, tuple[str, ...]] = {
    "kernel": (
        *("swiglu", "rmsnorm", "transpose", "matvec", "softmax"),
        *("layernorm", "maxpool", "conv1d", "matmul", "attention"),
    ),
    "assistant": ("office",),
    "research": ("blackbox", "modelling"),
    "web": ("svg", "page", "webgl"),
}
MAX_DIFFICULTY = 5


class SynthesizedRow(Struct, frozen=True, kw_only=True):
    id: str = ""
    type: TaskType | AssignmentType
    prompt: str
    answer: str = ""
    aliases: tuple[str, ...] = ()
    """Other names of the answer, which earn the same."""
    sources: tuple[str, ...] = ()
    concept: str = ""
    """The concept that the task is about. Training and held-out tasks are split by concept."""
    topic: str = ""
    hops: int = 1
    form: str = ""
    """Which form of question the task asks, among those of its type."""
    clues: tuple[str, ...] = ()
    """What the scripted solver works from."""
    max_turns: int = 100
    bundle: str = ""
    pass_rate: float | None = None
    """The share of a policy's episodes that passed, if it was measured."""


_ROW = msgspec.json.Decoder(SynthesizedRow)


def row_of(task: Task) -> SynthesizedRow:
    return _ROW.decode(task.row)
