"""Triton kernels for attention over the paged pool. Only a GPU's engine imports this.

Their grids and arguments are the same for every step of one shape: what differs is read from device
memory, so a CUDA graph can replay them. A block holds [keys and values, heads, tokens, width].
"""

import triton
import triton.language as tl

TILE_FIELDS = tl.constexpr(6)
"""The number of fields in `step_inputs.Tile`."""


@triton.jit(do_not_specialize=["token_count"])
def store(
    keys: tl.tensor, values: tl.tensor, pool: tl.tensor, slots: tl.tensor, token_count: tl.tensor,
    key_token_stride: tl.tensor, key_head_stride: tl.tensor,
    value_token_stride: tl.tensor, value_head_stride: tl.tensor, block_stride: tl.tensor,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each token's key and value to its slot. Padding has the slot -1."""
    head = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)[None, :]
    slot = tl.load(slots + token, mask=token < token_count, other=-1)[:, None]
    mask = (slot >= 0) & (dims < WIDTH)
    key = tl.load(keys + token[:, None] * key_token_stride + head * key_head_stride + dims, mask)
    value = tl.load(
        values + token[:, None] * value_token_stride + head * value_head_stride + dims, mask
    )
    target = pool + slot // BLOCK * block_stride + (head * BLOCK + slot % BLOCK) * WIDTH + dims
    tl.store(target, key.to(pool.dtype.element_ty), mask)
    tl.store(target + KV_HEADS * BLOCK * WIDTH, value.to(pool.dtype.element_ty), mask)


@triton.jit
def _read_blocks(
    total: tl.tensor, top: tl.tensor, mass: tl.tensor,
    query: tl.tensor, positions: tl.tensor, last: tl.tensor, pool: tl.tensor, table: tl.tensor,
    first: tl.tensor, end: tl.tensor, scale: tl.tensor, block_stride: tl.tensor,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, WINDOW: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """An online softmax, in base 2. Without `MASKED`, every query sees all of these blocks."""
    tokens, dims = tl.arange(0, BLOCK), tl.arange(0, PADDED)
    within = tokens[:, None] * WIDTH + dims[None, :]
    for index in range(first, end):
        source = pool + tl.load(table + index) * block_stride + within
        places = index * BLOCK + tokens
        if MASKED or PADDED != WIDTH:  # unwritten memory may be NaN, and 0 times NaN is NaN
            written = (places[:, None] <= last) & (dims[None, :] < WIDTH)
            key = tl.load(source, written, 0.0)
            value = tl.load(source + KV_HEADS * BLOCK * WIDTH, written, 0.0)
        else:
            key = tl.load(source)
            value = tl.load(source + KV_HEADS * BLOCK * WIDTH)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if MASKED:
            distance = positions[:, None] - places[None, :]
            is_seen = distance >= 0
            if WINDOW > 0:
                is_seen = is_seen & (distance < WINDOW)
            scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        mass = mass * kept + tl.sum(weights, 1)
        total = tl.dot(
            weights.to(value.dtype), value, total * kept[:, None], input_precision="ieee"
        )
        top = higher
    return total, top, mass


@triton.jit
def attend(
    queries: tl.tensor, pool: tl.tensor, table: tl.tensor, tiles: tl.tensor,
    output: tl.tensor, log_masses: tl.tensor, scale: tl.tensor,
    query_token_stride: tl.tensor, query_head_stride: tl.tensor, block_stride: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, WINDOW: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """Attention for one tile's queries, in all heads that share a KV head, which is read once.

    With `SPLIT`, a tile is one token and a part of its context, and `combine` joins the parts.
    """
    kv_head, number = tl.program_id(0), tl.program_id(1)
    tile = tiles + number * TILE_FIELDS
    count = tl.load(tile + 1).to(tl.int32)
    if count > 0:
        row, position = tl.load(tile), tl.load(tile + 2).to(tl.int32)
        blocks = table + tl.load(tile + 3)
        first, end = tl.load(tile + 4).to(tl.int32), tl.load(tile + 5).to(tl.int32)
        rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
        token, head = rows // GROUP, (kv_head * GROUP + rows % GROUP).to(tl.int64)
        mask = (token < count)[:, None] & (dims < WIDTH)
        offsets = (row + token) * query_token_stride + head * query_head_stride
        query = tl.load(queries + offsets[:, None] + dims, mask, 0.0).to(pool.dtype.element_ty)
        last = position + count - 1
        positions, own = tl.minimum(position + token, last), pool + kv_head * (BLOCK * WIDTH)
        total, mass = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS], tl.float32)
        top = tl.full([ROWS], -1e30, tl.float32)  # finite, as a row may see nothing in a block
        edge = first
        if WINDOW == 0 and not SPLIT:
            edge = (position + 1) // BLOCK
            total, top, mass = _read_blocks(
                total, top, mass, query, positions, last, own, blocks, first, edge, scale,
                block_stride, KV_HEADS, WIDTH, PADDED, BLOCK, WINDOW, False,
            )  # fmt: skip
        total, top, mass = _read_blocks(
            total, top, mass, query, positions, last, own, blocks, edge, end, scale,
            block_stride, KV_HEADS, WIDTH, PADDED, BLOCK, WINDOW, True,
        )  # fmt: skip
        if SPLIT:
            place = number * (KV_HEADS * GROUP) + head
            tl.store(log_masses + place, top + tl.log2(mass), token < count)
        else:
            place = (row + token) * (KV_HEADS * GROUP) + head
        result = (total / mass[:, None]).to(output.dtype.element_ty)
        tl.store(output + place[:, None] * WIDTH + dims, result, mask)


@triton.jit
def combine(
    parts: tl.tensor, log_masses: tl.tensor, bounds: tl.tensor, output: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the split-KV results for one head of one token. A row without any gets zeros."""
    head, row = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(bounds + row).to(tl.int32), tl.load(bounds + row + 1).to(tl.int32)
    dims = tl.arange(0, PADDED)
    total, mass = tl.zeros([PARTS, PADDED], tl.float32), tl.zeros([PARTS], tl.float32)
    top = tl.full([PARTS], -1e30, tl.float32)
    for start in range(first, end, PARTS):
        numbers = start + tl.arange(0, PARTS)
        place = numbers * HEADS + head
        own = tl.load(log_masses + place, numbers < end, float("-inf"))
        mask = (numbers < end)[:, None] & (dims < WIDTH)[None, :]
        part = tl.load(parts + place[:, None] * WIDTH + dims[None, :], mask, 0.0)
        higher = tl.maximum(top, own)
        weight, kept = tl.exp2(own - higher), tl.exp2(top - higher)
        total = total * kept[:, None] + part * weight[:, None]
        mass, top = mass * kept + weight, higher
    kept = tl.exp2(top - tl.max(top, 0))
    result = tl.sum(total * kept[:, None], 0) / tl.maximum(tl.sum(mass * kept, 0), 1e-30)
    target = output + (row * HEADS + head) * WIDTH + dims
    tl.store(target, result.to(output.dtype.element_ty), dims < WIDTH)
