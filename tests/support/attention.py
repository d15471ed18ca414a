"""Seeded random batches of every kind of span, and textbook attention on them in float64."""

import random
from array import array

import torch

from minispec.engine.attention.sdpa import SdpaAttention
from minispec.engine.batch import Batch, View
from minispec.engine.model.rotary import HeadNorm

KINDS = ("decode", "chain", "tree", "branches", "block", "prefill")
LAYER, EPS = 1, 1e-3


def random_span(rng, kind, context, size):
    """Its start, its number of tokens, and its views."""
    start = rng.randint(1, context)
    if kind == "decode":
        return start, 1, None
    if kind == "chain":
        return start, rng.randint(2, 8), None
    if kind == "prefill":
        return rng.choice([0, start]), size, None
    if kind == "block":
        return start, size, [View(start + i, start + size) for i in range(size)]
    if kind == "tree":
        views = [View(start, start, 1)]
        for node in range(1, size):
            parent = rng.choice(views[-rng.choice([1, 4, 256]) :])
            views.append(View(parent.position + 1, start, parent.extra | 1 << node))
        return start, size, views
    views, size = [], min(size, 16)
    for index in range(
        size
    ):  # each leaves the sequence somewhere, and has earlier nodes of its own
        prefix = rng.randint(max(0, start + index - 255), start)
        own = start + index - prefix
        views.append(View(prefix + 3, prefix, 1 << own | rng.getrandbits(own)))
    return start, size, views


def make_batch(spans, block_size, rng):
    """Gives the (start, size, views) spans scattered blocks. Also returns the size of the pool."""
    widths = [-(-(start + size) // block_size) + rng.randint(0, 1) for start, size, _ in spans]
    pool = sum(widths) + 3
    free, batch = rng.sample(range(pool), pool), Batch()
    for (start, size, views), width in zip(spans, widths, strict=True):
        blocks = array("i", [free.pop() for _ in range(width)])
        batch.add([rng.randrange(200) for _ in range(size)], start, blocks, size, views)
    return batch, pool


def random_batch(seed, block_size, context, size, kinds=KINDS):
    rng = random.Random(seed)
    spans = [random_span(rng, kind, context, rng.randint(2, size)) for kind in kinds]
    rng.shuffle(spans)
    return make_batch(spans, block_size, rng)


def add_windows(batch, rng):
    """To all but one span, each with its own size. A window holds its token's own slot."""
    for span in batch.spans[1:]:
        size, ahead = rng.choice([1, 9, 150]), rng.choice([0, 2, 2**30])
        slots = range(span.start, span.end)
        span.windows = [(max(0, slot + 1 - size), slot + 1 + ahead) for slot in slots]


def by_slot(backend):
    """A view of one layer of the cache, [slots, 2, kv_heads, dim]."""
    if isinstance(backend, SdpaAttention):
        return backend.cache[LAYER].unflatten(0, (2, -1)).permute(2, 0, 1, 3)
    return backend.cache[LAYER].transpose(0, 1)


def worst_error(make, shape, kernels, block_size, batch, pool, normed=True):
    """The largest relative error of any head of any token, in the results or in the stored KV."""
    backend = make(shape, pool, block_size, kernels)
    generator = torch.Generator(kernels.device).manual_seed(len(batch.tokens))

    def normal(*size):
        return torch.randn(size, generator=generator, device=kernels.device)

    heads, kv_heads, dim = shape.num_heads, shape.num_kv_heads, shape.head_dim
    cache = by_slot(backend).fill_(torch.nan)  # so that reading a wrong slot shows
    slots = [
        torch.tensor(
            [s.blocks[i // block_size] * block_size + i % block_size for i in range(s.end)]
        )
        for s in batch.spans
    ]
    for span, own in zip(batch.spans, slots, strict=True):
        cache[own[: span.start]] = kernels.place(normal(span.start, 2, kv_heads, dim))
    qkv = kernels.place(normal(len(batch.tokens), heads + 2 * kv_heads, dim))
    angles = 3 * normal(len(qkv), 1, dim // 2)
    weight = kernels.place(1 + 0.3 * normal(heads + kv_heads, dim))
    norm = HeadNorm(weight, EPS, kernels.norm(weight, EPS)) if normed else None

    qk, v = qkv.double().split([heads + kv_heads, kv_heads], 1)
    if normed:
        qk = qk / (qk.square().mean(-1, keepdim=True) + EPS).sqrt() * weight
    x, y, cos, sin = qk[..., 0::2], qk[..., 1::2], angles.double().cos(), angles.double().sin()
    qk = torch.stack([x * cos - y * sin, x * sin + y * cos], -1).flatten(2)
    expected_cache, expected, row = cache.double(), [], 0
    for span, own in zip(batch.spans, slots, strict=True):
        rows = slice(row, row + span.end - span.start)
        expected_cache[own[span.start :]] = torch.stack([qk[rows, heads:], v[rows]], 1)
        expected.append(
            textbook(qk[rows, :heads], expected_cache[own], span, LAYER in shape.sliding)
        )
        row = rows.stop

    inputs = backend.prepare(batch)
    assert inputs.tokens.tolist() == batch.tokens
    assert inputs.positions.tolist() == batch.positions()
    found = inputs.attend(LAYER, qkv, norm, torch.polar(torch.ones_like(angles), angles))
    written = ~expected_cache.isnan().flatten(1).any(1)
    assert cache[~written].isnan().all(), "a slot outside the batch was written"
    pairs = (
        (found.view(-1, heads, dim), torch.cat(expected)),
        (cache[written], expected_cache[written]),
    )
    errors = [((ours - true).norm(dim=-1) / true.norm(dim=-1)).max() for ours, true in pairs]
    return float(torch.stack(errors).max())


def textbook(q, kv, span, sliding):
    views = span.views or [View(index, index + 1) for index in range(span.start, span.end)]
    visible = torch.zeros(len(q), span.end, dtype=torch.bool)
    for row, (_, prefix, extra) in zip(visible, views, strict=True):
        row[:prefix] = True
        row[[prefix + bit for bit in range(extra.bit_length()) if extra >> bit & 1]] = True
    for row, (first, end) in zip(
        visible, span.windows if sliding and span.windows else (), strict=False
    ):
        row[:first] = row[end:] = False
    k, v = kv.repeat_interleave(q.shape[1] // kv.shape[2], 2).unbind(1)
    scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5
    weights = scores.masked_fill(~visible.to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, v)
