"""Prefix cache lookup: finds the longest cached prefix of a context, to the token.

With recurrent layers, a prefix is of use only where its state was kept too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rollouts.inference.kv.keys import BLOCK_TOKENS, Key, block_key, state_key

LENGTHS_PER_LOOKUP = 256

Known = Callable[[Sequence[Key]], set[Key]]
"""Returns which of the given keys are cached. Each call may be a message to another process."""


class Hit(NamedTuple):
    length: int
    shared: list[Key]
    """The keys of the hit's full blocks, which are never written again and so can be shared."""
    copied: list[Key]
    """The keys of its partial block, if any, then its state. These are written to, so copied."""


def hit_at(length: int, chain: Sequence[Key], tokens: Sequence[int], state_pages: int) -> Hit:
    """The hit for the first `length` tokens. `chain` must have the keys of their full blocks."""
    shared = list(chain[1 : 1 + length // BLOCK_TOKENS])
    return Hit(length, shared, _copied(length, chain, tokens, state_pages))


def longest_hit(chain: Sequence[Key], tokens: Sequence[int], state_pages: int, known: Known) -> Hit:
    """The longest cached prefix. It never includes the last token, whose logits are needed."""
    found = known(chain[1:])
    full = next((n for n, key in enumerate(chain[1:]) if key not in found), len(chain) - 1)
    longest = min(len(tokens) - 1, (full + 1) * BLOCK_TOKENS - 1)
    lengths = range(longest, 0 if state_pages else full * BLOCK_TOKENS, -1)
    for start in range(0, len(lengths), LENGTHS_PER_LOOKUP):
        part = lengths[start : start + LENGTHS_PER_LOOKUP]
        signs = {_copied(each, chain, tokens, min(1, state_pages))[-1]: each for each in part}
        for length in sorted(map(signs.__getitem__, known(list(signs))), reverse=True):
            hit = hit_at(length, chain, tokens, state_pages)
            if not state_pages or len(known(hit.copied)) == len(hit.copied):
                return hit
    return hit_at(0 if state_pages else full * BLOCK_TOKENS, chain, tokens, state_pages)


def _copied(length: int, chain: Sequence[Key], tokens: Sequence[int], pages: int) -> list[Key]:
    full, rest = divmod(length, BLOCK_TOKENS)
    end = block_key(chain[full], tokens[length - rest : length]) if rest else chain[full]
    return [end] * bool(rest) + [state_key(end, page) for page in range(pages if length else 0)]
