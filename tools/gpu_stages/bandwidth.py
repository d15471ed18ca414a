"""How close one layer's attention, all three kernels, comes to the device's limits."""

import random

import torch

from minispec.engine.attention.paged import TritonAttention
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.linear import Kernels
from minispec.engine.runner.graphs import CudaRecorder
from tests.support.attention import make_batch
from tools.gpu_stages.stage import Stage, run_jobs

GOAL = 0.7  # of the bandwidth, at batch 128 with 4,000 tokens of context
LAYERS = 8  # taken in turn, so that the KV comes from memory and not from the L2 cache
HEADS = {"32B": (64, 8, 128), "0.6B": (16, 8, 128)}
# Each sequence's context, and its new tokens.
CASES = {
    "128 x 4,000": ([4000] * 128, 1),
    "128 x 4,000, verifying 8": ([4000] * 128, 8),
    "127 x 500 and 1 x 32,000": ([500] * 127 + [32_000], 1),
    "32 x 1,000": ([1000] * 32, 1),
    "1 x 32,000": ([32_000], 1),
    "1 x 500": ([500], 1),
    "prefill of 8,192": ([0], 8192),
}


def layer_seconds(stage: Stage, shape: CacheShape, contexts: list[int], size: int) -> float:
    kernels = Kernels(stage.device, torch.bfloat16 if stage.on_gpu else torch.float16)
    batch, pool = make_batch([(start, size, None) for start in contexts], 16, random.Random(0))
    backend = TritonAttention(shape, pool, 16, kernels)
    backend.cache.normal_()
    attend, count = backend.prepare(batch).attend, len(batch.tokens)
    qkv = backend.cache.new_empty(count, shape.num_heads + 2 * shape.num_kv_heads, shape.head_dim)
    qkv.normal_()
    rotation = torch.ones(count, 1, shape.head_dim // 2, dtype=torch.complex64, device=stage.device)

    def layers() -> None:
        for layer in range(shape.num_layers):
            attend(layer, qkv, None, rotation)

    return stage.seconds(CudaRecorder()(layers) if stage.on_gpu else layers, 4) / shape.num_layers


def measure(stage: Stage, _: str) -> None:
    name = torch.cuda.get_device_name() if stage.on_gpu else "CPU"
    limits = f"{stage.bytes_per_s / 1e12:.2f} TB/s, {stage.flops_per_s / 1e12:.0f} TFLOP/s"
    stage.report("a copy, and a matrix product", f"{name}: {limits}")
    heads = HEADS if stage.on_gpu else {"tiny": (2, 1, 16)}
    cases = CASES if stage.on_gpu else {"2 x 100": ([100] * 2, 1), "prefill of 8": ([0], 8)}
    for model, sizes in heads.items():
        shape = CacheShape(LAYERS if stage.on_gpu else 1, *sizes)
        for case, (contexts, size) in cases.items():
            seconds = layer_seconds(stage, shape, contexts, size)
            read = 2 * shape.elements_per_token / shape.num_layers * sum(c + size for c in contexts)
            flops = sum(4 * size * (c + size / 2) for c in contexts) * sizes[0] * shape.head_dim
            share = read / seconds / stage.bytes_per_s
            rate = f"{share:.0%} of the bandwidth, {flops / seconds / 1e12:.0f} TFLOP/s"
            check, result = f"{model}, {case}", f"{seconds * 1e6:.0f} µs, {rate}"
            if case.startswith("128 x 4,000"):
                stage.aim(check, share >= GOAL, result)
            else:
                stage.report(check, result)


if __name__ == "__main__":
    run_jobs(measure)
