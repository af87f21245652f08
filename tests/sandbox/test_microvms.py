"""Against a stand-in for AgentENV, with the real SDK."""

import pytest

from rollouts.config.schema import SandboxConfig
from rollouts.sandbox.images import image_flaw
from rollouts.sandbox.microvms import MicroVms
from rollouts.sandbox.protocol import SandboxError
from rollouts.types.problems import Image

pytestmark = pytest.mark.slow

CONFIG = SandboxConfig(kind="e2b")


async def test_the_network_is_off_and_the_lifetime_outlasts_a_command(agentenv):
    await MicroVms(CONFIG, "run").create("a")
    await MicroVms(SandboxConfig(kind="e2b", network=True, template="mine"), "run").create("b")
    plain, online = (each.made for each in agentenv.machines.values())
    assert (plain.internet, online.internet, online.template_id) == (False, True, "mine")
    assert plain.timeout > CONFIG.timeout_s


async def test_a_task_s_image_is_the_template_that_the_config_gives_it(agentenv):
    config = SandboxConfig(kind="e2b", template="usual", images={"a:1": "of-a", "b:1": "host"})
    for name in ("a:1", "b:1"):
        await MicroVms(config, "run").create(name, image=Image(name))
    assert [each.made.template_id for each in agentenv.machines.values()] == ["of-a", "usual"]
    assert '"c:1" = "its-template"' in image_flaw(Image("c:1"), config)


async def test_a_dead_worker_s_sandboxes_are_reaped_and_only_ours(agentenv):
    await MicroVms(CONFIG, "another run").create("a")
    dead = MicroVms(CONFIG, "run")
    lost, _ = await dead.create("a"), await dead.create("b")
    stored = await lost.snapshot()
    await lost.snapshot()
    await lost.pause()

    def owners():
        return sorted(tuple(each.made.metadata.values()) for each in agentenv.machines.values())

    await MicroVms(CONFIG, "run").create("a", [stored.data])
    assert owners() == [("another run", "a"), ("run", "a"), ("run", "b")]
    assert len(agentenv.snapshots) == 1
    await MicroVms(CONFIG, "run").reap()
    assert (owners(), len(agentenv.snapshots)) == ([("another run", "a")], 1)


@pytest.mark.parametrize(("keep", "left"), [(True, 2), (False, 0)])
async def test_snapshots_do_not_pile_up(agentenv, keep, left):
    box = await MicroVms(CONFIG, "run").create("a")
    for _ in range(4):
        await box.snapshot()
    await box.destroy(keep_snapshots=keep)
    assert (len(agentenv.machines), len(agentenv.snapshots)) == (0, left)


async def test_a_fork_that_fails_within_a_successful_reply_is_an_error(agentenv):
    box, agentenv.fails_forks = await MicroVms(CONFIG, "run").create("a"), True
    with pytest.raises(SandboxError, match="no room"):
        await box.fork()
