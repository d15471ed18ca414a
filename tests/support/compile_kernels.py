"""Compiles, with no GPU, every kernel that the published models launch. Prints their resources.

Of the packed products it takes a sample, or with --all every variant, which takes minutes.
It is a program of its own because Triton cannot compile once its interpreter is on.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from minispec.engine.attention import paged, triton_kernels
from minispec.engine.batch import Batch
from minispec.engine.device.hardware import Gpu
from minispec.engine.model import fused, packed
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.linear import Kernels
from minispec.engine.model.quantized import quantize
from minispec.engine.model.rotary import HeadNorm

CONFIGS = Path(__file__).parents[2] / "tools" / "configs"
RANKS = {
    "Qwen3-0.6B": 1,
    "Qwen3-32B": 1,
    "Qwen3-235B-A22B": 8,
    "R1-Distill-Qwen-1.5B": 1,
    "R1-Distill-Qwen-32B": 1,
}
KERNELS = ("rotate_and_store", "attend", "merge")
KINDS = ("fp8", "int8", "int4")
FUSED = ("add_and_norm_kernel", "gate_kernel", "choose_kernel", "sort_kernel")


def launches(shape, normed, major):
    """The back end's own calls, as (kernel's name, arguments, keywords)."""
    fakes = {name: mock.MagicMock() for name in KERNELS}
    with (
        mock.patch.multiple(triton_kernels, **fakes),
        mock.patch.object(paged, "describe_gpu", lambda _: Gpu(major)),
    ):
        kernels = Kernels(torch.device("cpu"), torch.bfloat16, fp8_cache=shape.scales is not None)
        batch = Batch()
        batch.add([0], 0, [0], 0)
        qkv = kernels.place(torch.ones(1, shape.num_heads + 2 * shape.num_kv_heads, shape.head_dim))
        rotation = torch.ones(1, 1, shape.head_dim // 2, dtype=torch.complex64)
        attend = paged.TritonAttention(shape, 1, 16, kernels).prepare(batch).attend
        attend(0, qkv, HeadNorm(qkv[0], 1e-6, None) if normed else None, rotation)
    return calls_of(fakes)


def fused_launches(arch, ranks):
    fakes = {name: mock.MagicMock() for name in FUSED}
    hidden = torch.ones(1, arch.hidden_size, dtype=torch.bfloat16)
    inner = (arch.expert_size if arch.expert_layers else arch.mlp_size) // ranks
    with mock.patch.multiple(fused, **fakes):
        fused.add_and_norm(hidden, hidden, hidden[0], arch.norm_eps)
        fused.gate(hidden.new_ones(1, 2 * inner))
        if arch.expert_layers:
            logits = hidden.new_ones(1, arch.num_experts)
            fused.route(logits, arch.active_experts, arch.normalise_experts)
    return calls_of(fakes)


def packed_launches(kind, step, tokens, experts, major):
    """The sizes of a matrix are no constants of these kernels, so a small one stands for all."""
    fakes = {name: mock.MagicMock() for name in ("product", "unpack")}
    matrix = quantize(torch.ones(16 * experts, step), kind)
    counts = torch.ones(experts, dtype=torch.long) if experts > 1 else None
    with mock.patch.multiple(packed, describe_gpu=lambda _: Gpu(major), **fakes):
        x = torch.ones(tokens * -(-experts // 2), step, dtype=torch.bfloat16)
        packed.Packed(matrix, x.device, experts)(x, counts)
    return calls_of(fakes)


def packed_variants(every):
    """Steps of 64 and 32 are for the 235B's experts on eight ranks, and for small groups."""
    if every:
        sizes = [*itertools.product((16, 32, 64, 128), (1, 128)), (2048, 1)]
        return [(k, step, *size) for k in KINDS for step in (128, 64, 32) for size in sizes]
    sizes = [(128, 16, 1), (64, 16, 128)]
    return [(k, *size) for k in KINDS for size in sizes] + [("fp8", 128, n, 1) for n in (128, 2048)]


def calls_of(fakes):
    calls = {name: fake.__getitem__.return_value.call_args_list for name, fake in fakes.items()}
    return [(name, *call) for name in fakes for call in calls[name]]


def resources(kernel, arguments, keywords, major):
    options = {name: keywords.pop(name) for name in list(keywords) if name.startswith("num_")}
    given = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = keywords | {name: None for name, value in given.items() if value is None}
    signature = {
        name: "constexpr" if name in constants else mangle_type(given[name])
        for name in kernel.arg_names
    }
    aligned = {  # as a launch would find them; wide loads depend on it
        (index,): [["tt.divisibility", 16]]
        for index, value in enumerate(arguments)
        if isinstance(value, torch.Tensor) or kernel.arg_names[index] == "num_outputs"
    }
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 10 * major, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "shared": compiled.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "pipelined": "cp.async" in compiled.asm["ptx"],
    }


def report(label, calls, major):
    for name, arguments, keywords in calls:
        module = next(each for each in (triton_kernels, fused, packed) if hasattr(each, name))
        found = resources(getattr(module, name), arguments, keywords, major)
        print(json.dumps({"for": label, "major": major, "kernel": name, **found}), flush=True)


def main():
    every = "--all" in sys.argv
    for major in (8, 9):
        for model, ranks in RANKS.items():
            arch = read_architecture(ModelFiles(str(CONFIGS / model)))
            shape = CacheShape.of(arch, ranks)
            report(model, launches(shape, arch.qk_norm, major) + fused_launches(arch, ranks), major)
            if every or model == "R1-Distill-Qwen-32B":  # the nearest to spilling
                shape = replace(shape, scales=torch.ones(arch.num_layers, 2))
                report(f"{model}, FP8 cache", launches(shape, arch.qk_norm, major), major)
        head = CacheShape(1, 32, 8, 128, sliding=(0,))
        report("a head with a window", launches(head, False, major)[1:2], major)
        for variant in packed_variants(every):
            report(variant, packed_launches(*variant, major), major)


if __name__ == "__main__":
    main()
