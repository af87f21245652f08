"""Prefix cache keys. A key identifies a whole prefix, and the weight version that began it."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

BLOCK_TOKENS = 64
"""Smaller blocks would make decode attention slow. Cache hits are still exact to the token."""

Key = bytes


def root_key(version: int, is_fused: bool = False) -> Key:
    """The parent key of a first block. It keeps apart the KV of different versions and layouts."""
    return bytes([is_fused]) + version.to_bytes(15, "big")


def block_key(parent: Key, tokens: Sequence[int]) -> Key:
    """The key of `tokens`, a block or the start of one, after the prefix that `parent` names."""
    return blake2b(parent + array("I", tokens).tobytes(), digest_size=16).digest()


def state_key(end: Key, page: int) -> Key:
    """The key of one page of the recurrent state after the prefix that `end` names."""
    return end + page.to_bytes(4, "big")


def extend_chain(chain: list[Key], tokens: Sequence[int], blocks: int) -> None:
    """Grow `chain`, which begins with a root, until it names `blocks` full blocks of `tokens`."""
    for start in range((len(chain) - 1) * BLOCK_TOKENS, blocks * BLOCK_TOKENS, BLOCK_TOKENS):
        chain.append(block_key(chain[-1], tokens[start : start + BLOCK_TOKENS]))


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
