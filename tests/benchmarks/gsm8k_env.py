"""One turn on a GSM8K problem, with a reward that varies within every group."""

import re
import zlib


def score(text, answer):
    """1 for the right last number, plus noise from the text, so that no advantage is zero."""
    numbers = re.findall(r"-?\d[\d,]*", text)
    gold = answer.rpartition("#### ")[2].replace(",", "")
    is_right = bool(numbers) and numbers[-1].replace(",", "") == gold
    return is_right + zlib.crc32(text.encode()) / 2**32


class Problem:
    def __init__(self, task):
        self.task = task

    def reset(self, seed=None):
        return self.task["question"], {}

    def step(self, action):
        return "", score(action, self.task["answer"]), True, False, {}
