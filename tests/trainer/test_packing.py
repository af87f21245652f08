import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollouts.trainer import masked_attention
from rollouts.trainer.masked_attention import MaskedAttention
from rollouts.trainer.packing import pack
from rollouts.trainer.shares import own_share
from rollouts.types.examples import Example
from tests.trainer.test_trainer import SEQUENCES


def sizes(trees):
    return [len(each.tokens) for tree in trees for each in tree.walk()]


def group(prompt, siblings, reply, first=0):
    return [
        Example(
            token_ids=[first] * prompt + [1000 + member] * reply,
            targets=[*range(prompt, prompt + reply)],
        )
        for member in range(siblings)
    ]


def test_a_shared_prefix_is_computed_once():
    batch = [Example(token_ids=ids, targets=targets) for ids, targets, _ in SEQUENCES]
    assert sizes(pack(batch, max_tokens=512)) == [3 + 20 + 4 + 1]


def test_a_batch_is_cut_between_groups_and_not_inside_one():
    batch = [each for first in (1, 2, 3) for each in group(10, 3, 6, first)]
    assert sizes(pack(batch, max_tokens=45)) == [25, 25, 25]
    assert sizes(pack(batch, max_tokens=50)) == [50, 25]
    assert sizes(pack(batch[:3], max_tokens=20)) == [10, 10, 5]


@pytest.mark.parametrize("max_tokens", [2, 512, 2048, 8192])
def test_a_group_s_prompt_is_computed_once_however_long_it_is(max_tokens):
    trees = pack(group(4000, 8, 500), max_tokens)
    assert sum(sizes(trees)) == 7992
    assert max(tree.held_tokens for tree in trees) <= max(max_tokens, 4000 + 512)


def test_a_system_prompt_is_shared_too_but_a_few_tokens_get_no_pass():
    def batch(system):
        groups = (group(3000, 4, 600, first) for first in (1, 2))
        return [
            Example(token_ids=[0] * system + [*e.token_ids], targets=[system + 3599])
            for each in groups
            for e in each
        ]

    assert sizes(pack(batch(1000), 2048)) == [1000, *[3000, *[599] * 4] * 2]
    assert sizes(pack(batch(9), 2048)) == [3009, *[599] * 4] * 2


def test_ranks_get_equal_work_with_a_group_s_prompt_counted_once():
    batch = [*group(900, 4, 26, 1), *group(10, 2, 246, 2), *group(10, 2, 246, 3)]
    assert [len(own_share(batch, rank, 2)) for rank in range(2)] == [4, 4]
    assert sorted(len(own_share(batch[:1], rank, 3)) for rank in range(3)) == [0, 0, 1]


ROWS = st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=30), min_size=1, max_size=12)


@given(rows=ROWS, max_tokens=st.integers(1, 40), parts=st.integers(1, 3), step=st.integers(1, 3))
def test_each_target_is_predicted_once_from_its_own_context(rows, max_tokens, parts, step):
    batch = [Example(token_ids=row, targets=[*range(1, len(row), step)]) for row in rows]
    found = []

    def read(tree, past, first):
        assert tree.depth == len(past)
        for node, token, place in tree.targets.T.tolist():
            path = [each for each in range(node + 1) if tree.last_descendant[each] >= node]
            assert [tree.positions[e] - len(past) for e in path] == [*range(len(path))]
            found.append((first + place, [*past, *(tree.tokens[each] for each in path), token]))
        for child in tree.children:
            read(child, [*past, *tree.tokens], first)

    for part in range(parts):
        first = len(found)
        for tree in pack(own_share(batch, part, parts), max_tokens):
            read(tree, [], first)
    contexts = [[*each.token_ids[: target + 1]] for each in batch for target in each.targets]
    assert sorted(found) == [*enumerate(contexts)]


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        results = operation(*arguments, **options or {})
        made = [each.numel() for each in tree_leaves(results) if torch.is_tensor(each)]
        self.numbers = max([self.numbers, *made])
        return results


@pytest.mark.parametrize(("window", "most"), [(512, 256 * 768), (None, 256 * 8000)])
def test_no_mask_grows_with_the_square_of_a_tree(window, most):
    [tree] = pack(group(4000, 2, 4001), 16_000)
    tensor = torch.randn(1, 1, len(tree.tokens), 8, requires_grad=True)
    with Largest() as largest:
        MaskedAttention(tree, window, tensor)(tensor, tensor, tensor, None).sum().backward()
    assert largest.numbers <= most


@pytest.mark.parametrize("window", [None, 37])
def test_masks_that_are_aligned_for_cuda_s_kernel_hide_the_same_tokens(window, monkeypatch):
    monkeypatch.setitem(masked_attention.TILE_TOKENS, "cpu", 50)
    [tree] = pack(group(133, 3, 204), 16_000)
    tensor, outputs = torch.randn(1, 1, len(tree.tokens), 8), []
    for alignment in (1, 8):
        monkeypatch.setitem(masked_attention.MASK_ALIGNMENT, "cpu", alignment)
        attention = MaskedAttention(tree, window, tensor)
        outputs.append(attention(tensor, tensor, tensor, None))
    masks = [tile.mask for run in attention._runs for tile in run.tiles if tile.mask is not None]
    assert masks and not any(e.storage_offset() % 8 or e.stride(0) % 8 for e in masks)
    assert torch.equal(*outputs)
