"""Three domains in which more tokens buy more reward, and a careless solver for the cold start."""

import random

DIGITS = 12
RULES = {
    "copy": lambda digits: digits,
    "next": lambda digits: "".join(str((int(each) + 1) % 10) for each in digits),
    "flip": lambda digits: digits[::-1],
}


class Drill:
    """Rewrite a row of digits by a rule. Each one that is right, in its place, earns a share."""

    def __init__(self, task: dict):
        self.task = task

    def reset(self, seed: int | None = None) -> tuple[str, dict]:
        return f"{self.task['rule']} {self.task['digits']}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        wanted = RULES[self.task["rule"]](self.task["digits"])
        right = sum(one == other for one, other in zip(action, wanted, strict=False))
        return "", right / max(DIGITS, len(action)), True, False, {}


def solve(task: dict, messages: list[dict]) -> str:
    """It stops where it likes, and gets about one digit in four wrong."""
    wanted = RULES[task["rule"]](task["digits"])[: random.randint(1, DIGITS)]
    return "".join(random.choice("0123456789") if random.random() < 0.3 else e for e in wanted)
