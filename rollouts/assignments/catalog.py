"""Makes the assignment of a generated task, and says what it needs on a machine."""

from collections.abc import Callable
from typing import Any

from msgspec.json import decode

from rollouts.assignments.assistant.assignment import Assistant
from rollouts.assignments.assistant.events import Agenda
from rollouts.assignments.kernel.assignment import Kernel, KernelBrief, kernel_problem
from rollouts.assignments.protocol import Assignment, Brief, Premises
from rollouts.assignments.research.blackbox import BlackBox, BlackBoxBrief
from rollouts.assignments.research.modelling import Modelling, ModellingBrief
from rollouts.assignments.web.assignment import Web, WebBrief
from rollouts.assignments.web.browser import browser_problem
from rollouts.config import SandboxConfig
from rollouts.envs.rows import Row
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.providers import provider_problem

_BY_TYPE: dict[str, tuple[type[Brief], Callable[[Any, Premises], Assignment]]] = {
    "kernel": (KernelBrief, Kernel),
    "assistant": (Agenda, lambda agenda, _: Assistant(agenda)),
    "blackbox": (BlackBoxBrief, BlackBox),
    "modelling": (ModellingBrief, Modelling),
    "web": (WebBrief, Web),
}


def brief_of(row: Row, bundle: bytes) -> Brief:
    """Raises `ValueError` unless the two go together."""
    if _name(row) not in _BY_TYPE:
        raise ValueError(f"there is no form {row.form!r}")
    return decode(bundle, type=_BY_TYPE[_name(row)][0])


def assignment_of(row: Row, brief: Brief, premises: Premises) -> Assignment:
    return _BY_TYPE[_name(row)][1](brief, premises)


def _name(row: Row) -> str:
    return row.form if row.type == "research" else row.type


async def need_of(kind: str, config: SandboxConfig, grading: GradingSandboxes) -> str | None:
    """What tasks of this type lack here, found by trying where they are graded."""
    if kind == "assistant":
        return None
    if problem := provider_problem(config):
        return f"{kind} tasks need a sandbox: {problem.removesuffix('.')}"
    if kind == "kernel":
        return await kernel_problem(grading)
    return await browser_problem(grading) if kind == "web" else None
