"""An engine's traffic with the external pool, in order, on a thread beside its steps.

What is staged has been read ahead into the engine's own host memory, within a limit.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from rollouts.kv.counters import KvCounters
from rollouts.kv.external import ExternalKv, Payload
from rollouts.kv.keys import Key

MESSAGE_BYTES = 48 * 2**20
STAGED_BYTES = 256 * 2**20

_Place = tuple[Future[list[Payload | None]], int]


class Transfers:
    def __init__(self, external: ExternalKv, block_bytes: int, counters: KvCounters) -> None:
        self.message_blocks = max(1, MESSAGE_BYTES // block_bytes)
        self._staged_blocks = STAGED_BYTES // block_bytes
        self._external = external
        self._counters = counters
        self._thread = ThreadPoolExecutor(1, "kv")
        self._staged: dict[Key, _Place] = {}

    def write(self, entries: Mapping[Key, Payload]) -> None:
        """Returns once they are there, so the blocks can be used again, or asked for elsewhere."""
        self._thread.submit(self._external.write, entries).result()
        self._counters.written_back_bytes += sum(map(len, entries.values()))

    def discard(self, keys: Sequence[Key]) -> None:
        self._thread.submit(self._external.discard, keys).result()

    def held(self, keys: Sequence[Key]) -> set[Key]:
        """A key that is held may still read as None."""
        asked = [key for key in keys if key not in self._staged]
        answers = self._thread.submit(self._external.holds, asked).result() if asked else []
        return set(keys) - {key for key, is_held in zip(asked, answers, strict=True) if not is_held}

    def read(self, keys: Sequence[Key]) -> Iterator[tuple[Key, Payload | None]]:
        """Each message is read while the one before it is taken in."""
        early = {key: self._staged.pop(key) for key in keys if key in self._staged}
        messages = self._messages([key for key in keys if key not in early])
        late: dict[Key, _Place] = {}
        for key in keys:
            if len(late) <= self.message_blocks:
                late |= self._ask(next(messages, []))
            is_early = key in early
            future, index = (early if is_early else late).pop(key)
            if (payload := future.result()[index]) is not None:
                self._counters.restored_bytes += len(payload)
                self._counters.prefetched_bytes += len(payload) * is_early
            yield key, payload

    def stage(self, keys: Iterable[Key]) -> None:
        """Have as many of the first of these staged as fit, and no others. It does not wait."""
        wanted = dict.fromkeys(islice(keys, self._staged_blocks))
        self._staged = {key: place for key, place in self._staged.items() if key in wanted}
        for message in self._messages([key for key in wanted if key not in self._staged]):
            self._staged |= self._ask(message)

    def _messages(self, keys: list[Key]) -> Iterator[list[Key]]:
        size = self.message_blocks
        return (keys[start : start + size] for start in range(0, len(keys), size))

    def _ask(self, keys: list[Key]) -> dict[Key, _Place]:
        if not keys:
            return {}
        future = self._thread.submit(self._external.read, keys)
        return {key: (future, index) for index, key in enumerate(keys)}
