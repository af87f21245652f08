"""Makes the assignment of a generated task, and says what it needs on a machine."""

from msgspec.json import decode

from rollouts.assignments.assistant.assignment import Assistant
from rollouts.assignments.assistant.events import Agenda
from rollouts.assignments.kernel.assignment import Kernel, KernelBrief, kernel_problem
from rollouts.assignments.protocol import Assignment, Premises
from rollouts.assignments.research.blackbox import BlackBox, BlackBoxBrief
from rollouts.assignments.research.modelling import Modelling, ModellingBrief
from rollouts.assignments.web.assignment import Web, WebBrief
from rollouts.assignments.web.browser import browser_problem
from rollouts.config import SandboxConfig
from rollouts.envs.rows import Row
from rollouts.sandbox.grading import GradingSandboxes
from rollouts.sandbox.providers import provider_problem


def assignment_of(row: Row, bundle: bytes, premises: Premises) -> Assignment:
    if row.type == "kernel":
        return Kernel(decode(bundle, type=KernelBrief), premises)
    if row.type == "assistant":
        return Assistant(decode(bundle, type=Agenda))
    if row.type == "web":
        return Web(decode(bundle, type=WebBrief), premises)
    if row.form == "blackbox":
        return BlackBox(decode(bundle, type=BlackBoxBrief), premises)
    return Modelling(decode(bundle, type=ModellingBrief), premises)


async def need_of(kind: str, config: SandboxConfig, grading: GradingSandboxes) -> str | None:
    """What tasks of this type lack here, found by trying where they are graded."""
    if kind == "assistant":
        return None
    if problem := provider_problem(config):
        return f"{kind} tasks need a sandbox: {problem.removesuffix('.')}"
    if kind == "kernel":
        return await kernel_problem(grading)
    return await browser_problem(grading) if kind == "web" else None
