"""A conversation as a supervised example, with the tokens that a live episode would have."""

from collections.abc import Sequence

from msgspec import Struct

from rollouts.agent.chat import ChatFormat
from rollouts.envs.protocol import Exchange
from rollouts.learn.examples import Example


class Demonstration(Struct, frozen=True):
    origin: str
    """As an error would name it."""
    exchanges: Sequence[Exchange]
    system: str | None = None
    preface: str = ""

    def example(self, chat: ChatFormat) -> Example:
        ids: list[int] = []
        targets: list[int] = []
        for exchange in self.exchanges:
            if ids:
                ids += chat.follow_up(exchange.observation, ids[-1])
            else:
                ids += chat.prompt(self.preface + exchange.observation, self.system)
            spoken = chat.spoken(exchange.action)
            targets += range(len(ids), len(ids) + len(spoken))
            ids += spoken
        return Example(token_ids=ids, targets=targets)
