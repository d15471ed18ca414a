"""The Triton kernels of a layer's attention, in the order in which they run.

`layout.py` explains tiles and pieces. No program reads what another of its launch writes.
A layer's keys and values are each [slots, KV_HEADS, DIM]. `WIDTH` is `DIM`, up to a power of two.
With `fp8_scales`, [2], they are FP8 numbers, which are to be multiplied by those.
"""

from typing import Any

import triton
import triton.language as tl

from minispec.engine.attention import layout
from minispec.engine.model.triton_parts import from_fp8, steps, to_fp8

LOWEST = tl.constexpr(-1e30)  # finite, so that a row that has seen nothing yet yields no NaN

# As constexprs these enter the key of Triton's cache on disk, which a module's attributes do not.
TOKEN_COLUMNS, SLOT, PREFIX, PARTIAL, SPLITS = map(
    tl.constexpr, (layout.TOKEN_COLUMNS, layout.SLOT, layout.PREFIX, layout.PARTIAL, layout.SPLITS)
)
FLOOR, CEILING = map(tl.constexpr, (layout.FLOOR, layout.CEILING))
PIECE_COLUMNS, FIRST, COUNT, TABLE = map(
    tl.constexpr, (layout.PIECE_COLUMNS, layout.FIRST, layout.COUNT, layout.TABLE)
)
COMMON, REACH, PARTS, PART = map(
    tl.constexpr, (layout.COMMON, layout.REACH, layout.PARTS, layout.PART)
)
MASK_WORDS, MAX_SPLITS = map(tl.constexpr, (layout.MASK_WORDS, layout.MAX_SPLITS))


@triton.jit(do_not_specialize=["num_tokens"])
def rotate_and_store(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, DIM]
    norm_weight: tl.tensor,  # [HEADS + KV_HEADS, DIM], or None
    rotation: tl.tensor,  # [tokens, DIM]: cosine and sine, in turn
    tokens: tl.tensor,
    queries: tl.tensor,  # [tokens, HEADS, DIM], written
    keys: tl.tensor,
    values: tl.tensor,
    fp8_scales: tl.tensor,
    num_tokens: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Norm and rotate the queries and keys, and put the keys and values into the cache."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    dim = tl.arange(0, WIDTH)[None, :]
    inside = (token < num_tokens) & (dim < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    slot = tl.load(tokens + token * TOKEN_COLUMNS + SLOT, token < num_tokens, -1)
    given = tl.load(qkv + row * DIM + dim, inside, 0.0)
    turn = tl.load(rotation + token * DIM + dim, inside, 0.0)

    x = given.to(tl.float32)
    if norm_weight is not None:
        weight = tl.load(norm_weight + head * DIM + dim, inside & ~is_value, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps) * weight.to(tl.float32)
    real, imaginary = tl.split(tl.reshape(x, (ROWS, WIDTH // 2, 2)))
    cos, sin = tl.split(tl.reshape(turn, (ROWS, WIDTH // 2, 2)))
    pairs = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    rotated = tl.reshape(pairs, (ROWS, WIDTH)).to(given.dtype)

    tl.store(queries + (token * HEADS + head) * DIM + dim, rotated, inside & is_query)
    place = (slot.to(tl.int64) * KV_HEADS + (head - HEADS) % KV_HEADS) * DIM + dim
    cached = inside & (slot >= 0) & ~is_query
    # A mask replaces a key's score, but only gives a value the weight 0, and 0 * NaN is NaN.
    # So a value that is not finite is stored as 0, and its key carries the NaN.
    its_value = tl.load(qkv + (row + KV_HEADS) * DIM + dim, cached & ~is_value, 0.0)
    sound = tl.min(_is_finite(its_value).to(tl.int32), 1, keep_dims=True) == 1
    key, value = tl.where(sound, rotated, float("nan")), tl.where(_is_finite(given), given, 0.0)
    if fp8_scales is not None:
        key = to_fp8(key.to(tl.float32) / tl.load(fp8_scales))
        value = to_fp8(value.to(tl.float32) / tl.load(fp8_scales + 1))
    dtype: tl.constexpr = keys.dtype.element_ty
    tl.store(keys + place, key.to(dtype, bitcast=True), cached & ~is_value)
    tl.store(values + place, value.to(dtype, bitcast=True), cached & is_value)


@triton.jit
def _is_finite(x: tl.tensor) -> Any:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def attend(
    queries: tl.tensor,  # [tokens, HEADS, DIM]; the results of whole tiles replace them
    keys: tl.tensor,
    values: tl.tensor,
    fp8_scales: tl.tensor,
    tokens: tl.tensor,
    masks: tl.tensor,
    pieces: tl.tensor,
    table: tl.tensor,
    partials: tl.tensor,  # [split pieces * tile tokens, HEADS, DIM], written
    log_sums: tl.tensor,  # [split pieces * tile tokens, HEADS], written
    scale: tl.tensor,  # of the scores, for exponentials to base 2
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLIDING: tl.constexpr,
) -> None:
    """One piece, for one KV head. Its rows are the tile's tokens times the heads that share it."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    piece = pieces + number * PIECE_COLUMNS
    first, count = tl.load(piece + FIRST), tl.load(piece + COUNT)
    common, reach = tl.load(piece + COMMON), tl.load(piece + REACH)
    part, parts = tl.load(piece + PART), tl.load(piece + PARTS)
    blocks = table + tl.load(piece + TABLE)
    if count == 0:
        return

    dim = tl.arange(0, WIDTH)[None, :]
    place, head, used = _rows(piece, kv_head, GROUP, ROWS)
    token = first + place
    own = queries + (token.to(tl.int64) * HEADS + head)[:, None] * DIM + dim
    q = tl.load(own, used[:, None] & (dim < DIM), 0.0)
    keys += kv_head * DIM
    values += kv_head * DIM
    if fp8_scales is not None:
        scale *= tl.load(fp8_scales)
        if q.dtype == tl.bfloat16:  # FP8 becomes float16 far more cheaply, and queries fit in it
            q = q.to(tl.float16)

    lowest = 0
    if SLIDING:  # the pieces divide only what is within a window
        floor = tl.load(tokens + token * TOKEN_COLUMNS + FLOOR, used, reach)
        ceiling = tl.load(tokens + token * TOKEN_COLUMNS + CEILING, used, 0)
        lowest = tl.min(floor, 0) // SLOTS * SLOTS
    length = tl.cdiv(reach - lowest, parts * SLOTS) * SLOTS
    start = lowest + part * length
    end = tl.minimum(start + length, reach)
    unmasked_end = tl.maximum(start, tl.minimum(common, end) // SLOTS * SLOTS)
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, WIDTH), tl.float32)
    for at in steps(start, unmasked_end, SLOTS):
        index = at + tl.arange(0, SLOTS)
        k, v = _read(keys, values, blocks, index, q.dtype, KV_HEADS, DIM, WIDTH, BLOCK_SIZE)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SLIDING:
            scores = tl.where(_within(at, floor, ceiling, SLOTS), scores, -float("inf"))
        peak, total, out = _accumulate(scores, v, peak, total, out)
    place, head, used = _rows(piece, kv_head, GROUP, ROWS)
    token = first + place
    prefix = tl.load(tokens + token * TOKEN_COLUMNS + PREFIX, used, 0)
    for at in steps(unmasked_end, end, SLOTS, num_stages=1):
        index = tl.minimum(at + tl.arange(0, SLOTS), end - 1)  # the table ends with the sequence
        k, v = _read(keys, values, blocks, index, q.dtype, KV_HEADS, DIM, WIDTH, BLOCK_SIZE)
        visible = _visible(masks + token * MASK_WORDS, used, at - prefix, SLOTS)
        if SLIDING:
            visible &= _within(at, floor, ceiling, SLOTS)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        peak, total, out = _accumulate(
            tl.where(visible, scores, -float("inf")), v, peak, total, out
        )

    total = tl.where(total > 0, total, 1.0)  # a row may see nothing of a piece
    out /= total[:, None]
    if fp8_scales is not None:
        out *= tl.load(fp8_scales + 1)
    inside = used[:, None] & (dim < DIM)
    if parts == 1:
        own = queries + (token.to(tl.int64) * HEADS + head)[:, None] * DIM + dim
        tl.store(own, out.to(queries.dtype.element_ty), inside)
    else:
        row = (number * (ROWS // GROUP) + place) * HEADS + head
        tl.store(partials + row[:, None] * DIM + dim, out, inside)
        tl.store(log_sums + row, peak + tl.log2(total), used)


@triton.jit
def _rows(piece: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> Any:
    """Each row's token within the piece, its head, and whether it has a token at all.

    The volatile load keeps the compiler from holding one call's results in registers for the next,
    through a loop that has none to spare.
    """
    count = tl.load(piece + COUNT, volatile=True)
    row = tl.arange(0, ROWS) + tl.minimum(count, 0)
    return row // GROUP, kv_head * GROUP + row % GROUP, row // GROUP < count


@triton.jit
def _read(
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    index: tl.tensor,
    dtype: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> Any:
    """One head's keys and values at these places of a sequence, each [slots, WIDTH]."""
    slot = tl.load(blocks + index // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + index % BLOCK_SIZE
    dim = tl.arange(0, WIDTH)[None, :]
    place = slot[:, None] * (KV_HEADS * DIM) + dim
    k, v = tl.load(keys + place, dim < DIM, 0.0), tl.load(values + place, dim < DIM, 0.0)
    if k.dtype.primitive_bitwidth == 8:
        k, v = from_fp8(k, True), from_fp8(v, False)
    return k.to(dtype), v.to(dtype)


@triton.jit
def _visible(masks: tl.tensor, used: tl.tensor, offset: tl.tensor, SLOTS: tl.constexpr) -> Any:
    """[rows, SLOTS]: which slots each row sees, from `offset` past the end of its prefix on.

    Read as one string of bits, a row has ones for its prefix, then its mask, then zeros.
    """
    tl.static_assert(SLOTS <= 64)
    word, shift = offset >> 6, (offset & 63).to(tl.uint64)
    low, high = _word(masks, used, word), _word(masks, used, word + 1)
    window = (low >> shift) | (high << 1 << (63 - shift))  # a shift by 64 is undefined
    if SLOTS <= 32:
        window = window.to(tl.uint32)  # half the registers
    return (window[:, None] >> tl.arange(0, SLOTS).to(window.dtype)[None, :]) & 1 != 0


@triton.jit
def _within(at: tl.tensor, floor: tl.tensor, ceiling: tl.tensor, SLOTS: tl.constexpr) -> Any:
    """[rows, SLOTS]: which slots from `at` on are in each row's window."""
    index = at + tl.arange(0, SLOTS)[None, :]
    return (floor[:, None] <= index) & (index < ceiling[:, None])


@triton.jit
def _word(masks: tl.tensor, used: tl.tensor, word: tl.tensor) -> Any:
    stored = tl.load(masks + word, used & (word >= 0) & (word < MASK_WORDS), 0)
    return tl.where(word < 0, -1, stored).to(tl.uint64, bitcast=True)


@triton.jit
def _accumulate(
    scores: tl.tensor, v: tl.tensor, peak: tl.tensor, total: tl.tensor, out: tl.tensor
) -> Any:
    """A step of the online softmax. `total` and `out` are relative to the highest score so far."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), out


@triton.jit(do_not_specialize=["num_tokens"])
def merge(
    results: tl.tensor,  # [tokens, HEADS, DIM], written for the tokens of split tiles
    tokens: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    """Weigh one head's partial results by their shares of the whole softmax."""
    head, part, dim = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, WIDTH)
    for token in steps(tl.program_id(1), num_tokens, tl.num_programs(1)):
        parts = tl.load(tokens + token * TOKEN_COLUMNS + SPLITS)
        first = tl.load(tokens + token * TOKEN_COLUMNS + PARTIAL)
        if parts > 1:
            row, used = (first + part * TILE_TOKENS) * HEADS + head, part < parts
            log_sum = tl.load(log_sums + row, used, -float("inf"))
            inside = used[:, None] & (dim < DIM)[None, :]
            partial = tl.load(partials + row[:, None] * DIM + dim[None, :], inside, 0.0)
            weights = tl.exp2(log_sum - tl.max(log_sum, 0))
            out = tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0)
            own = results + (token.to(tl.int64) * HEADS + head) * DIM + dim
            tl.store(own, out.to(results.dtype.element_ty), dim < DIM)
