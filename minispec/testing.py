"""The distribution test: does an acceptance rule or a policy leave sampling unchanged?

It needs SciPy, which the `testing` extra installs.
"""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from scipy import stats

from minispec.api.errors import MinispecError
from minispec.api.params import SamplingParams
from minispec.assemble import build_target
from minispec.cli.vllm import from_keywords
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.acceptance import AcceptanceRule
from minispec.engine.core import Engine

THRESHOLD = 1e-3  # a sound rule's p-value falls below it once in a thousand seeds
VOCAB_SIZE = 20  # more tokens than a draft's q can hold
TEMPERATURE = 1.2
PROMPT = [3, 4]
DRAFTER_NOISE = 0.3  # the drafter is wrong often enough to matter


def distribution_test(
    rule: AcceptanceRule | None = None,
    speculative_config: Mapping[str, Any] | None = None,
    sequences: int = 200,
    seed: int = 0,
) -> float:
    """The p-value of "every token follows the target's distribution", on a tiny random pair.

    The drafter runs in-process, under `ordinary` unless `speculative_config` says otherwise.
    Each sequence has 20 tokens. More sequences find a smaller bias.
    """
    with tempfile.TemporaryDirectory() as folder:
        paths, models = [Path(folder, name) for name in ("target", "drafter")], _tiny_pair()
        for model, path in zip(models, paths, strict=True):
            model.save_pretrained(path)
        exact = {"device": "cpu", "dtype": "float32", "num_kv_blocks": 2048, "seed": seed}
        config = EngineConfig.from_dict({"model": paths[0], "max_num_batched_tokens": 4096} | exact)
        drafts = {"model": paths[1], "policy": "ordinary", **(speculative_config or {})}
        engine = build_target(
            config, from_keywords(SpeculativeConfig, {"num_kv_blocks": 2048} | drafts)
        )
        try:
            engine.acceptance_rule = rule
            outputs = sample(engine, sequences)
        finally:
            engine.close()
    if not engine.stats.speculation.drafted:
        raise MinispecError("no draft was verified, so there is nothing to test")
    return p_value(*models, outputs)


def sample(engine: Engine, sequences: int, seed: int | None = None) -> torch.Tensor:
    """[sequences, 20]: continuations of `PROMPT`."""
    params = SamplingParams(sequences, TEMPERATURE, seed=seed, max_tokens=20, ignore_eos=True)
    result = engine.add_request("sample", PROMPT, params)
    while not result.finished:
        engine.step()
    return torch.tensor([output.token_ids for output in result.outputs])


@torch.inference_mode()
def p_value(target: Any, drafter: Any, outputs: torch.Tensor) -> float:
    """Of the hypothesis that these outputs of `sample` follow `target`, a transformers model.

    Under it, a token's place in the cumulative distribution for its prefix is uniform, however the
    tokens are ordered. They are ordered by p/q, where a faulty acceptance rule shows most; by q,
    where favouring a tree's drafts does; and by the drafter's confidence after them, where a look
    ahead does.
    """
    sequences = torch.cat([torch.tensor([PROMPT]).expand(len(outputs), -1), outputs], 1)
    p, q = (
        (model(sequences).logits[:, len(PROMPT) - 1 : -1] / TEMPERATURE).softmax(-1)
        for model in (target, drafter)
    )
    orders = (p / q, q, _confidence_after_each_token(drafter, sequences))
    own = functools.partial(torch.gather, dim=-1, index=outputs[..., None])
    jitter = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(0))
    places = [(p * (key < own(key))).sum(-1) + jitter * own(p)[..., 0] for key in orders]
    least = min(stats.kstest(place.flatten(), "uniform").pvalue for place in places)
    return min(1.0, len(orders) * float(least))


def _confidence_after_each_token(model: Any, sequences: torch.Tensor) -> torch.Tensor:
    """[sequences, outputs, tokens]: the next top probability, had that output been that token."""
    size, length = model.config.vocab_size, sequences.shape[1]
    outputs = length - len(PROMPT)
    places = torch.arange(len(PROMPT), length).repeat_interleave(size)
    positions = torch.cat([torch.arange(length), places])
    visible = (positions < positions[:, None]) & (torch.arange(len(positions)) < length)
    mask = torch.where(visible | torch.eye(len(positions), dtype=torch.bool), 0, -torch.inf)
    tokens = torch.cat([sequences, torch.arange(size).repeat(len(sequences), outputs)], 1)
    logits = model(tokens, position_ids=positions[None], attention_mask=mask[None, None]).logits
    best: torch.Tensor = (logits[:, length:] / TEMPERATURE).softmax(-1).amax(-1)
    return best.view(-1, outputs, size)


def _tiny_pair() -> tuple[Any, Any]:
    """A random Llama, and a perturbed copy of it."""
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=64,
    )
    target, drafter = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for (name, ours), theirs in zip(target.named_parameters(), drafter.parameters(), strict=True):
        values, noise = torch.randn(2, *ours.shape, generator=generator)
        scale = 0.5 if "lm_head" in name or "embed" in name else 0.15
        ours.data = float("norm" in name) + scale * values
        theirs.data = ours.data + scale * DRAFTER_NOISE * noise
    return target, drafter
