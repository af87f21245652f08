"""Environments that a tiny random model can earn varied rewards in."""

import os
import time


class Letters:
    """Pays for the share of lower-case letters. A row sets the turns, the wait and any fault."""

    def __init__(self, task):
        self.task, self.turn = task, 0

    def reset(self, seed=None):
        return f"Write letters, {self.task['id']}.", {}

    def step(self, action):
        if self.task.get("fault") == "exit":
            os._exit(1)
        time.sleep(self.task.get("wait_s", 0))
        self.turn += 1
        letters = sum("a" <= each <= "z" for each in action) / max(1, len(action))
        reward = self.task.get("reward", letters / self.task["turns"]) * self.task.get("scale", 1)
        return "More.", reward, self.turn == self.task["turns"], False, {}
