"""Seeds that depend on what they are for, never on the order in which work happens."""

from hashlib import blake2b


def derive_seed(*parts: int | str, bits: int = 63) -> int:
    digest = blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> (64 - bits)


def task_seed(seed: int, source: int, index: int) -> int:
    return derive_seed(seed, "task", source, index)
