"""Makes the assignment of a generated task, and says what it needs on a machine.

Assignments are imported on first use, as most runs have none and must start quickly.
"""

from collections.abc import Callable
from typing import Any

from msgspec.json import decode

from rollouts.config.schema import SandboxConfig
from rollouts.envs.assignments.protocol import Assignment, AssignmentBundle, AssignmentResources
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.providers import provider_problem
from rollouts.types.synthesized import SynthesizedRow


def brief_of(row: SynthesizedRow, bundle: bytes) -> AssignmentBundle:
    """Decode a task's bundle. Raises `ValueError` if it does not fit the row's type."""
    return decode(bundle, type=_kind(row)[0])


def assignment_of(
    row: SynthesizedRow, brief: AssignmentBundle, resources: AssignmentResources
) -> Assignment:
    return _kind(row)[1](brief, resources)


async def missing_requirement(
    kind: str, config: SandboxConfig, grading: GradingSandboxes
) -> str | None:
    """What this machine lacks for tasks of this type, found by a trial in a grading sandbox."""
    from rollouts.envs.assignments.kernel.assignment import kernel_problem
    from rollouts.envs.assignments.web.browser import browser_problem

    if kind == "assistant":
        return None
    if problem := provider_problem(config):
        return f"{kind} tasks need a sandbox: {problem.removesuffix('.')}"
    if kind == "kernel":
        return await kernel_problem(grading)
    return await browser_problem(grading) if kind == "web" else None


def _kind(
    row: SynthesizedRow,
) -> tuple[type[AssignmentBundle], Callable[[Any, AssignmentResources], Assignment]]:
    from rollouts.envs.assignments.assistant.assignment import Assistant
    from rollouts.envs.assignments.assistant.events import Agenda
    from rollouts.envs.assignments.kernel.assignment import Kernel, KernelBrief
    from rollouts.envs.assignments.research.blackbox import BlackBox, BlackBoxBrief
    from rollouts.envs.assignments.research.modelling import Modelling, ModellingBrief
    from rollouts.envs.assignments.web.assignment import Web, WebBrief

    match row.form if row.type == "research" else row.type:
        case "kernel":
            return KernelBrief, Kernel
        case "assistant":
            return Agenda, lambda agenda, _: Assistant(agenda)
        case "blackbox":
            return BlackBoxBrief, BlackBox
        case "modelling":
            return ModellingBrief, Modelling
        case "web":
            return WebBrief, Web
    raise ValueError(f"there is no form {row.form!r}")
