"""A verifiers taskset: write a word backwards."""

from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["Backwards"]


class Word(vf.TaskData):
    word: str


class WordTask(vf.Task[Word]):
    @vf.reward(weight=1.0)
    async def likeness(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply or "", self.data.word[::-1]).ratio()


class Backwards(vf.Taskset[WordTask, vf.TasksetConfig]):
    def load(self) -> list[WordTask]:
        words = (Word(word=each, prompt=f"Write {each} backwards.") for each in ("stone", "lever"))
        return [WordTask(each, self.config.task) for each in words]
