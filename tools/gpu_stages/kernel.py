"""At the published shapes: attention and products against float64, and the rest against PyTorch."""

import importlib.util
import itertools
import random

import torch
import torch.nn.functional as F

from minispec.config import EngineConfig
from minispec.engine.attention.backends import choose_backend
from minispec.engine.model import fused, mlp
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.linear import Kernels
from minispec.engine.model.schemes import CODE_BYTES
from minispec.engine.sampling.largest import by_chunks
from tests.support.attention import (
    KINDS,
    add_windows,
    make_batch,
    random_batch,
    random_span,
    worst_error,
)
from tests.support.quantized import product_error
from tools.gpu_stages.stage import Stage, run_jobs

TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 2e-5}  # for the worst head of any token
# Heads, KV heads and their size. The last is a rank of Qwen3-235B-A22B's eight.
SHAPES = [(64, 8, 128), (16, 8, 128), (40, 8, 128), (12, 2, 128), (8, 1, 128)]
ODD_SHAPES = [(9, 3, 64), (4, 4, 80)]
# Each input's group, the outputs, and each expert's tokens.
PRODUCTS = [
    *((torch.arange(5120) // 128, 10_240, [tokens]) for tokens in (1, 20, 64, 300, 1500)),
    (torch.arange(25_600) // 128, 5120, [4]),
    (torch.arange(64, 256) // 128, 4096, [0, 40, 1, 7] * 32),  # a rank of the 235B's experts
    (torch.randperm(1000, generator=torch.Generator().manual_seed(0)) // 128, 1000, [3]),
]


def batches(stage: Stage, block_size: int) -> list:
    if not stage.on_gpu:
        return [random_batch(0, block_size, 200, 4)]
    rng = random.Random(0)
    return [
        random_batch(0, block_size, 300, 40),
        random_batch(1, block_size, 3000, 256, KINDS * 3),
        random_batch(2, block_size, 900, 8, ("decode", "chain", "tree") * 43),
        make_batch([random_span(rng, "tree", 500, 256), (30_000, 1, None)], block_size, rng),
        make_batch(
            [(0, 1500, None), (700, 900, None), (0, 65, None), (10, 129, None)], block_size, rng
        ),
    ]


def compare_with_twins(stage: Stage, dtype: str) -> None:
    """The parity stage runs these too, but only at tiny sizes, and loosely in 16 bits."""
    torch.manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=stage.device).to(getattr(torch, dtype))

    def add_and_norm(tokens: int, size: int) -> tuple:
        hidden, update, weight = normal(tokens, size), normal(tokens, size), normal(size)
        total, normed = hidden + update, fused.add_and_norm(hidden, update, weight, 1e-6)
        return (hidden, normed), (total, F.rms_norm(total, (size,), weight, 1e-6))

    def gate(tokens: int, inner: int) -> tuple:
        gate_up = normal(tokens, 2 * inner)
        return fused.gate(gate_up), mlp.gate(gate_up)

    def routing(tokens: int, experts: int) -> tuple:
        logits = normal(tokens, experts)
        logits = logits.argsort().to(logits.dtype) / 16  # no ties, which either may break its way
        routes = [route(logits, min(8, experts // 2), True) for route in (fused.route, mlp.route)]
        return tuple(
            (shares, counts, torch.repeat_interleave(counts)[order.argsort()])
            for shares, order, counts in routes
        )

    def top_k(rows: int, size: int) -> tuple:
        scores = normal(rows, size)
        (values, ids), expected = by_chunks(scores, 16), scores.topk(16).values
        return (values, scores.gather(1, ids)), (expected, expected)

    for name, compare, sizes in (
        ("add and norm", add_and_norm, [100, 1024, 5120]),
        ("gate", gate, [100, 192, 25_600]),
        ("routing", routing, [6, 128]),
        ("top-k", top_k, [2100, 151_936]),
    ):
        shapes = list(itertools.product([1, 7, 1000], sizes)) if stage.on_gpu else [(2, sizes[0])]
        with stage.attempt(f"{name}, {dtype}"):
            # Two roundings of a 16-bit number may each fall the other way.
            tolerance = max(1e-5, 3 * torch.finfo(getattr(torch, dtype)).eps)
            for shape in shapes:
                torch.testing.assert_close(*compare(*shape), rtol=tolerance, atol=1e-5)
            stage.report(f"{name}, {dtype}", f"as PyTorch's in {len(shapes)} shapes", "ok")


def compare_products(stage: Stage, dtype: str) -> None:
    cases = PRODUCTS if stage.on_gpu else [(torch.arange(64) // 32, 8, [2])]
    for kind in CODE_BYTES:
        with stage.attempt(name := f"{kind} product, {dtype}"):
            errors = [
                product_error(kind, *case, getattr(torch, dtype), stage.device) for case in cases
            ]
            require_small(stage, name, errors, dtype, "shapes")


def require_small(stage: Stage, name: str, errors: list[float], dtype: str, cases: str) -> None:
    worst = float(torch.tensor(errors).max())  # unlike `max`, this keeps a NaN
    result = f"worst relative error {worst:.1e} in {len(errors)} {cases}"
    stage.require(name, worst < TOLERANCES[dtype], result)


def check(stage: Stage, dtype: str) -> None:
    if dtype == "bfloat16" and not stage.on_gpu:
        stage.report(dtype, "Triton's interpreter cannot multiply it", "skipped")
        return
    compare_with_twins(stage, dtype)
    compare_products(stage, dtype)
    kernels = Kernels(stage.device, getattr(torch, dtype))
    shapes = {"bfloat16": SHAPES, "float16": ODD_SHAPES}.get(dtype, SHAPES[2:3])
    names = ["triton", "sdpa"]
    if stage.on_gpu and dtype != "float32" and importlib.util.find_spec("flash_attn"):
        names.append("flash")
    for name in names:
        with stage.attempt(f"{name}, {dtype}"):
            _, make, block_size = choose_backend(EngineConfig("", attention_backend=name), kernels)
            errors = [
                worst_error(make, CacheShape(2, *shape), kernels, block_size, *batch)
                for shape in (shapes if stage.on_gpu else [(6, 2, 16)])
                for batch in batches(stage, block_size)
            ]
            batch, pool = batches(stage, block_size)[1 if stage.on_gpu else 0]
            add_windows(batch, random.Random(0))
            sliding = CacheShape(2, *(shapes[0] if stage.on_gpu else (2, 1, 16)), sliding=(0, 1))
            errors.append(worst_error(make, sliding, kernels, block_size, batch, pool))
            require_small(stage, f"{name}, {dtype}", errors, dtype, "batches")


if __name__ == "__main__":
    run_jobs(check)
