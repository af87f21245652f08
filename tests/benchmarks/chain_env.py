"""Environments whose every observation depends on every action before it, exactly once."""

import hashlib
import json
import time
from pathlib import Path


def link(chain, action):
    return hashlib.sha256(f"{chain}|{action}".encode()).hexdigest()[:8]


class Chain:
    """With a `witness` in its row, it writes each step there as it begins."""

    def __init__(self, task):
        self.task = task

    def reset(self, seed=None):
        self.chain, self.turn = link(self.task["id"], seed), 0
        return self.chain, {}

    def step(self, action):
        before, self.chain, self.turn = self.chain, link(self.chain, action), self.turn + 1
        if "witness" in self.task:
            with Path(self.task["witness"]).open("a") as file:
                file.write(json.dumps([before, self.chain]) + "\n")
        time.sleep(self.task.get("wait_s", 0))
        return self.chain, int(self.chain, 16) / 2**32, self.turn == self.task["turns"], False, {}


class SavedChain(Chain):
    def snapshot(self):
        return json.dumps([self.chain, self.turn]).encode()

    def restore(self, state):
        self.chain, self.turn = json.loads(state)


def chain_of(row):
    """A stored row's observations, once they have been found to follow from its actions."""
    texts = [message["content"] for message in row.messages]
    expected = [link(row.task["id"], row.env_seed)]
    for action in texts[1::2]:
        expected.append(link(expected[-1], action))
    assert texts[::2] in (expected, []), f"{row.trajectory_id} lost or repeated a step"
    return texts[::2]
