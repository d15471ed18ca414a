"""Tiny quantized checkpoints of random codes, written by each format's description.

Each has a float twin of exactly the same weights, which `transformers` can run.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from minispec.engine.model.packed import Packed
from minispec.engine.model.quantized import Quantized
from tests.support.models import edit_json, save_model

FP8 = torch.float8_e4m3fn
GROUP = 32
# No size but the hidden one is whole groups, and a second rank starts inside a word of codes.
SIZES = {"hidden_size": 64, "intermediate_size": 104, "head_dim": 20, "attention_bias": True}
DENSE = SIZES | {"model_type": "llama", "mlp_bias": True, "num_hidden_layers": 1}
EXPERTS = SIZES | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 1,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
}


def compressed(layout, **weights):
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def packed(**weights):
    return compressed("pack-quantized", **{"strategy": "group", "group_size": GROUP} | weights)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
FORMATS = {
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "ct-fp8": compressed("float-quantized", type="float"),
    "ct-w8a8": compressed("int-quantized"),
    "ct-w8a16": packed(),
    "ct-w4a16": packed(num_bits=4, symmetric=False, actorder="group"),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"},
    "gptq": GPTQ,
    "gptq-8-shuffled": GPTQ | {"bits": 8, "desc_act": True},
    "gptq-v2": GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1},
    "gptq-v2-named-v1": GPTQ | {"sym": True},
}


def words(fields, bits, order=None, less=0):
    """Along each row, from the low bits up. `less` is taken from every field, with borrowing."""
    count = 32 // bits
    fields = np.pad(fields.numpy().astype(np.int64), ((0, 0), (0, -fields.shape[1] % count)))
    fields = fields.reshape(len(fields), -1, count)[..., order or list(range(count))] - less
    return torch.from_numpy((fields << bits * np.arange(count)).sum(2).astype(np.int32))


def random_module(name, outputs, inputs, generator):
    """Its tensors in the format `name`, and its float weight."""
    config = FORMATS[name]
    fields = config.get("config_groups", {}).get("group_0", {}).get("weights", config)
    rows, size = fields.get("weight_block_size") or (1, fields.get("group_size", -1))
    rows, size = outputs if name == "fp8-tensor" else rows, inputs if size == -1 else size
    groups = torch.arange(inputs) // size
    if fields.get("desc_act") or fields.get("actorder"):
        groups = groups[torch.randperm(inputs, generator=generator)]
    shape = -(-outputs // rows), -(-inputs // size)
    bits = fields.get("bits") or fields.get("num_bits", 8)
    scales = ((0.5 + torch.rand(shape, generator=generator)) * 0.4 / 2**bits).half()
    spread = scales.float().repeat_interleave(rows, 0)[:outputs, groups]
    if "fp8" in name:
        weight = (80 * torch.randn(outputs, inputs, generator=generator)).clamp(-448, 448).to(FP8)
        scale = {"weight_scale": scales.reshape(()) if name == "fp8-tensor" else scales}
        tensors = {"weight_scale_inv": scales} if name == "fp8-block" else scale
        return tensors | {"weight": weight, "input_scale": torch.ones(1)}, weight.float() * spread

    codes = torch.randint(2**bits, (outputs, inputs), generator=generator)
    zeros = torch.full(shape, 2 ** (bits - 1))
    if not fields.get("sym", fields.get("symmetric")):
        zeros += torch.randint(-2, 3, shape, generator=generator)
        zeros[::7, 0], zeros[1, 0] = 0, 2**bits - 1
    if name == "ct-w8a8":
        tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    elif name.startswith("ct"):
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor([outputs, inputs])
        if name == "ct-w4a16":
            tensors |= {"weight_zero_point": words(zeros.T, bits).T, "weight_g_idx": groups.int()}
    elif name == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        tensors["scales"] = scales.T
    else:
        qzeros = words(zeros.T, bits, less=0 if "v2" in name else 1)
        tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
        tensors["g_idx"] = groups.int()
    return tensors, (codes - zeros[:, groups]) * spread


def save_quantized(folder, name, options=DENSE, chosen=lambda module: module.endswith("_proj")):
    """The folders of the checkpoint and of its twin."""
    twin, ours = Path(save_model(folder / "twin", tokenizer=False, **options)), folder / name
    shutil.copytree(twin, ours)
    floats, stored = load_file(twin / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(0)
    for key, tensor in floats.items():
        module = key.removesuffix(".weight")
        if module != key and chosen(module):
            tensors, floats[key] = random_module(name, *tensor.shape, generator)
            stored |= {f"{module}.{end}": each.contiguous() for end, each in tensors.items()}
        else:
            stored[key] = tensor
    save_file(stored, ours / "model.safetensors")
    save_file(floats, twin / "new", {"format": "pt"})
    (twin / "new").replace(twin / "model.safetensors")
    edit_json(ours / "config.json", quantization_config=FORMATS[name])
    return str(ours), str(twin)


def product_error(kind, groups, outputs, counts, dtype, device):
    """The worst relative error of any token against float64. `counts` has each expert's tokens."""
    generator, rows = torch.Generator(device).manual_seed(0), outputs * len(counts)
    made = {"generator": generator, "device": device}
    shape, levels = (rows, int(groups.max()) + 1), 16 if kind == "int4" else 256
    codes = torch.randint(levels, (rows, len(groups)), dtype=torch.uint8, **made)
    zeros = torch.randint(1 if kind == "fp8" else levels, shape, dtype=torch.uint8, **made)
    if kind == "fp8":
        codes[codes & 0x7F == 0x7F] = 1  # NaN
    scales = (0.1 + torch.rand(shape, **made)) / levels / 8
    x = torch.randn(sum(counts), len(groups), **made).to(dtype)
    layer = Packed(Quantized(kind, codes, scales, zeros, groups), device, len(counts))
    found = layer(x, torch.tensor(counts, device=device) if len(counts) > 1 else None)
    expected = []
    for expert, own in enumerate(x.double().split(counts)):
        part = slice(expert * outputs, (expert + 1) * outputs)
        values = (codes[part].view(FP8) if kind == "fp8" else codes[part]).double()
        expected.append(own @ ((values - zeros[part][:, groups]) * scales[part][:, groups]).T)
    expected = torch.cat(expected)
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
