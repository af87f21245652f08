"""A task whose best strategy is the slow one. A model with a byte tokenizer acts by one token.

A random model quits half of the time, for 0; is quick two fifths of the time, for 0.6; and waits
a tenth of the time, which is rare enough for the others to fill several batches meanwhile. If the
deciding action is early, waiting earns 1. If it is late, waiting earns only 0.6 too, unless the
right action follows it.
"""

import asyncio


def choice(action):
    if not action or not action.isascii():
        return "quit"
    return "wait" if ord(action[0]) % 5 == 0 else "quick"


class Patience:
    def __init__(self, task):
        self.task, self.has_waited = task, False

    def reset(self, seed=None):
        return "?", {}

    async def step(self, action):
        chosen = choice(action)
        if self.has_waited:
            is_right = self.task["decided"] == "early" or chosen == "quick"
            return "", 1.0 if is_right else 0.6, True, False, {}
        if chosen != "wait":
            return "", 0.6 * (chosen == "quick"), True, False, {}
        await asyncio.sleep(self.task["wait_s"])
        self.has_waited = True
        return "!", 0.0, False, False, {}
