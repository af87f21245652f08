"""The tools, rewards and losses that a config can name.

Each reward and loss is named here by its import path, so that reading a config imports none.
"""

from typing import NamedTuple


class Loss(NamedTuple):
    function: str
    ratio_bounds: tuple[float, float]
    """The defaults of `train.ratio_min` and `train.ratio_max`."""
    is_by_trajectory: bool = False
    """Whether the function needs one trajectory's tokens at a time. That takes one more pass."""


SANDBOX_TOOLS = ("bash", "python", "read_file", "write_file", "edit_file")
BUILT_IN_TOOLS = (*SANDBOX_TOOLS, "sub_agents")
REWARDS = {
    "exact": "rollouts.rewards.by_answer:Exact",
    "number": "rollouts.rewards.by_answer:Number",
    "math": "rollouts.rewards.by_answer:Math",
    "tests": "rollouts.rewards.by_tests:HiddenTests",
    "tools": "rollouts.rewards.by_tools:ToolRewards",
    # An agent's reward comes turn by turn, and a judge's once the group is complete.
    "agent": "rollouts.rewards.protocol:BuiltInReward",
    "judge": "rollouts.rewards.protocol:BuiltInReward",
}
LOSSES = {
    "masked": Loss("rollouts.trainer.loss:masked", (0.5, 2.0)),
    "clip": Loss("rollouts.trainer.loss:clipped", (0.8, 1.2)),
    "gspo": Loss("rollouts.trainer.loss:gspo", (0.9997, 1.0004), is_by_trajectory=True),
    "cispo": Loss("rollouts.trainer.loss:cispo", (0.0, 5.0)),
}
