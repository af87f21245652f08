"""The contexts of an engine's streams, as a caller would keep them."""

import random
from collections import defaultdict

from rollouts.inference.protocol import Request
from tests import tiny


def text(length, seed=0):
    """Random bytes, which do not survive being decoded and encoded again."""
    return random.Random(seed).choices(range(2, tiny.VOCABULARY), k=length)


class Streams:
    def __init__(self):
        self.context = defaultdict(list)
        self.sampled = defaultdict(dict)  # stream -> position -> (version, log-probability)
        self.routing = defaultdict(dict)  # stream -> position -> bytes
        self.kv_version, self.finished, self.handed_over = {}, [], []

    def request(self, stream, observation, max_tokens=6, **changes):
        self.context[stream] += observation
        fields = {"temperature": 1.0, "stop_ids": frozenset(), "seed": ord(stream[-1])} | changes
        return Request(
            stream=stream,
            trajectory=ord(stream[-1]),
            token_ids=tuple(self.context[stream]),
            max_tokens=max_tokens,
            kv_version=self.kv_version.get(stream),
            **fields,
        )

    def take(self, replies):
        for reply in replies:
            for token, logprob in zip(reply.token_ids, reply.logprobs, strict=True):
                position = len(self.context[reply.stream])
                self.sampled[reply.stream][position] = (reply.version, logprob)
                self.context[reply.stream].append(token)
            first = len(self.context[reply.stream]) - len(reply.routing)
            self.routing[reply.stream] |= enumerate(reply.routing, first)
            self.kv_version[reply.stream] = reply.kv_version
            self.finished += [reply.stream] * reply.finished
            self.handed_over += [reply.stream] * reply.handed_over

    def versions(self, stream):
        return [version for version, _ in self.sampled[stream].values()]

    def gaps(self, stream, model, version, temperature=1.0):
        """From a plain forward pass, for the tokens of one version."""
        plain = tiny.plain_logprobs(model, self.context[stream], temperature).tolist()
        sampled = self.sampled[stream].items()
        return [abs(logprob - plain[place]) for place, (own, logprob) in sampled if own == version]

    def error(self, models, temperature=1.0):
        """The largest of the gaps, with the model of each version."""
        return max(
            gap
            for stream in self.sampled
            for version in set(self.versions(stream))
            for gap in self.gaps(stream, models[version], version, temperature)
        )
