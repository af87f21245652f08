"""Opens the sandbox provider that a config names: bubblewrap or microVMs."""

import asyncio
import os
from collections.abc import Sequence
from importlib.util import find_spec

from rollouts.config.schema import SandboxConfig
from rollouts.sandbox.protocol import Sandboxes


def open_sandboxes(
    config: SandboxConfig, run_id: str, limits_each_process: bool = True, hidden: Sequence[str] = ()
) -> Sandboxes:
    """No command sees the `hidden` paths, even within `config.mounts`."""
    if config.kind == "e2b":
        from rollouts.sandbox.microvms import MicroVms

        return MicroVms(config, run_id)
    from rollouts.sandbox.embedded import EmbeddedSandboxes

    return EmbeddedSandboxes(config, limits_each_process, hidden)


def provider_problem(config: SandboxConfig) -> str | None:
    """What the sandbox provider lacks on this machine, or None if it is usable."""
    if config.kind == "embedded":
        from rollouts.sandbox.bubblewrap import sandbox_problem

        return sandbox_problem()
    if not find_spec("e2b"):
        return "the e2b package is not installed. Run `pip install 'rollover[e2b]'`."
    if not os.environ.get("E2B_API_KEY"):
        return "E2B_API_KEY is not set. For AgentENV, set E2B_API_URL and E2B_SANDBOX_URL too."
    return None


def reap_sandboxes(config: SandboxConfig, run_id: str) -> None:
    """Destroy the microVMs that dead workers left. Embedded sandboxes die with their worker."""
    if config.kind == "e2b" and not provider_problem(config):
        from rollouts.sandbox.microvms import MicroVms

        asyncio.run(MicroVms(config, run_id).reap())
