"""How close a layer's attention and its quantized products come to the device's limits."""

import functools
import random
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from minispec.engine.attention.paged import TritonAttention
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.linear import Kernels
from minispec.engine.model.packed import Packed
from minispec.engine.model.quantized import quantize
from minispec.engine.model.schemes import CODE_BYTES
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
# Qwen3-32B's, as outputs and inputs. Together they are far larger than the L2 cache.
MATRICES = [(10_240, 5120), (5120, 8192), (51_200, 5120), (5120, 25_600)]
PRODUCT_TOKENS = (1, 8, 32, 128, 512, 1024, 1025, 8192)  # from 1,025 on, a matrix is unpacked


def replay_seconds(stage: Stage, run: Callable[[], None]) -> float:
    return stage.seconds(CudaRecorder(stage.device)(run) if stage.on_gpu else run, 4)


def layer_seconds(stage: Stage, shape: CacheShape, contexts: list[int], size: int) -> float:
    dtype = torch.bfloat16 if stage.on_gpu else torch.float16
    kernels = Kernels(stage.device, dtype, fp8_cache=shape.scales is not None)
    batch, pool = make_batch([(start, size, None) for start in contexts], 16, random.Random(0))
    backend = TritonAttention(shape, pool, 16, kernels)
    if kernels.fp8_cache:
        backend.cache.random_(64)  # the codes of the numbers from 0 to 2
    else:
        backend.cache.normal_()
    attend, count = backend.prepare(batch).attend, len(batch.tokens)
    heads = shape.num_heads + 2 * shape.num_kv_heads
    qkv = torch.randn(count, heads, shape.head_dim, dtype=dtype, device=stage.device)
    rotation = torch.ones(count, 1, shape.head_dim // 2, dtype=torch.complex64, device=stage.device)

    def layers() -> None:
        for layer in range(shape.num_layers):
            attend(layer, qkv, None, rotation)

    return replay_seconds(stage, layers) / shape.num_layers


def products(stage: Stage) -> None:
    dtype = torch.bfloat16 if stage.on_gpu else torch.float16
    normal = functools.partial(torch.randn, dtype=dtype, device=stage.device)
    weights = [normal(shape) for shape in (MATRICES if stage.on_gpu else [(8, 32)])]
    kinds = {"16 bits": [functools.partial(F.linear, weight=weight) for weight in weights]}
    for kind in CODE_BYTES:
        kinds[kind] = [Packed(quantize(weight, kind), stage.device) for weight in weights]

    def multiply(layers: list, inputs: list[torch.Tensor]) -> None:
        for layer, x in zip(layers, inputs, strict=True):
            layer(x)

    for tokens in PRODUCT_TOKENS if stage.on_gpu else (1,):
        inputs = [normal(tokens, weight.shape[1]) for weight in weights]
        times = {
            kind: replay_seconds(stage, functools.partial(multiply, layers, inputs))
            for kind, layers in kinds.items()
        }
        result = ", ".join(f"{kind} {seconds * 1e6:.0f} µs" for kind, seconds in times.items())
        stage.report(f"a 32B layer's products, {tokens} x", result)


def measure(stage: Stage, job: str) -> None:
    if job == "products":
        products(stage)
        return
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
            fp8 = replace(shape, scales=torch.ones(shape.num_layers, 2, device=stage.device))
            rate += f"; {layer_seconds(stage, fp8, contexts, size) * 1e6:.0f} µs with an FP8 cache"
            check, result = f"{model}, {case}", f"{seconds * 1e6:.0f} µs, {rate}"
            if case.startswith("128 x 4,000"):
                stage.aim(check, share >= GOAL, result)
            else:
                stage.report(check, result)


if __name__ == "__main__":
    run_jobs(measure)
