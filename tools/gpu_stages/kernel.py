"""The attention back ends against float64, on mixed batches at the published models' shapes."""

import importlib.util
import random

import torch

from minispec.config import EngineConfig
from minispec.engine.attention.backends import choose_backend
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.linear import Kernels
from tests.support.attention import KINDS, make_batch, random_batch, random_span, worst_error
from tools.gpu_stages.stage import Stage, run_jobs

TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 2e-5}  # for the worst head of any token
# Heads, KV heads and their size. The last is a rank of Qwen3-235B-A22B's eight.
SHAPES = [(64, 8, 128), (16, 8, 128), (40, 8, 128), (12, 2, 128), (8, 1, 128)]
ODD_SHAPES = [(9, 3, 64), (4, 4, 80)]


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


def check(stage: Stage, dtype: str) -> None:
    if dtype == "bfloat16" and not stage.on_gpu:
        stage.report(dtype, "Triton's interpreter cannot multiply it", "skipped")
        return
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
            worst = float(torch.tensor(errors).max())  # unlike `max`, this keeps a NaN
            result = f"worst relative error {worst:.1e} in {len(errors)} batches"
            stage.require(f"{name}, {dtype}", worst < TOLERANCES[dtype], result)


if __name__ == "__main__":
    run_jobs(check)
