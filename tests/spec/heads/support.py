"""Random heads, saved as their authors do, and a record of what a head proposes."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from minispec import LLM
from minispec.config import SpeculativeConfig
from minispec.spec.heads.proposer import HeadProposer
from tests.support.engines import EXACT

KINDS = ["eagle3", "dflash", "dspark", "jetspec"]
SHARED = Path(__file__).parents[3].resolve().parent / "shared" / "heads"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"there is no {SHARED}")


def head_files(target, kind, taps=(0,)):
    """A config and tensors for this target. `taps` are layers that the states enter."""
    of_target = json.loads((Path(target) / "config.json").read_text())
    hidden, vocab, dim, inner = of_target["hidden_size"], of_target["vocab_size"], 8, 24
    config = {
        "hidden_size": hidden,
        "vocab_size": vocab,
        "intermediate_size": inner,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": dim,
    }
    layer_ids, eagle = [tap - 1 for tap in taps], kind == "eagle3"
    prefix, inputs = ("midlayer", 2 * hidden) if eagle else ("layers.0", hidden)
    shapes = {
        "fc": (hidden, len(taps) * hidden),
        "norm": (hidden,),
        f"{prefix}.self_attn.q_proj": (2 * dim, inputs),
        f"{prefix}.self_attn.k_proj": (dim, inputs),
        f"{prefix}.self_attn.v_proj": (dim, inputs),
        f"{prefix}.self_attn.o_proj": (hidden, 2 * dim),
        f"{prefix}.mlp.gate_proj": (inner, hidden),
        f"{prefix}.mlp.up_proj": (inner, hidden),
        f"{prefix}.mlp.down_proj": (hidden, inner),
        f"{prefix}.input_layernorm": (hidden,),
        f"{prefix}.post_attention_layernorm": (hidden,),
    }
    tensors = {}
    if eagle:
        config["architectures"], config["draft_vocab_size"] = ["LlamaForCausalLM"], vocab - 2
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": layer_ids}
        shapes |= {"midlayer.hidden_norm": (hidden,), "lm_head": (vocab - 2, hidden)}
        tensors["d2t"] = 2 * (torch.arange(vocab - 2) > 4)
    else:
        own = {"mask_token_id": vocab - 1, "target_layer_ids": layer_ids}
        config |= {"architectures": ["DFlashDraftModel"], "block_size": 4, "dflash_config": own}
        config["num_target_layers"] = of_target["num_hidden_layers"]
        shapes |= {"hidden_norm": (hidden,)}
        shapes |= {f"layers.0.self_attn.{name}_norm": (dim,) for name in "qk"}
        if kind == "jetspec":
            own["causal_head"] = True
    if kind == "dspark":  # in the format of SpecForge
        config["architectures"] = ["DSparkDraftModel"]
        own |= {"projector_type": "dspark", "markov_rank": 4, "markov_head_type": "rnn"}
        own |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
        shapes |= {f"markov_head.markov_{name}": (vocab, 4) for name in ("w1", "w2")}
        shapes |= {
            "markov_head.joint_proj": (12, hidden + 8),
            "confidence_head.proj": (1, hidden + 4),
        }
        tensors["markov_head.joint_proj.bias"] = torch.zeros(12)
        tensors["confidence_head.proj.bias"] = torch.zeros(1)
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        values = 0.2 * torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = values + name.endswith("norm")
    return config, tensors


def save_head(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def open_llm(target, head, speculative=None, **options):
    settings = {"model": head, "policy": "ordinary", **(speculative or {})}
    return LLM(target, speculative_config=settings, **{**EXACT, **options})


def use_head(engine, head, **settings):
    config = SpeculativeConfig(model=head, **{"policy": "ordinary", **settings})
    engine.use(HeadProposer(engine.config, config))


def record_proposals(engine):
    """Fills in with each request's proposals, as they are verified."""
    proposals = {}

    def begin(requests):
        for request in requests:
            if request.proposal:
                proposals.setdefault(request.request_id, []).append(list(request.proposal))

    engine.proposer.begin = begin
    return proposals


def tokens_of(proposals):
    return [[draft.token for draft in proposal] for proposal in proposals]


def paths_of(tokens, parents):
    """Of a tree, each node's tokens from the root on."""
    paths = []
    for token, parent in zip(tokens, parents, strict=True):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    return paths
