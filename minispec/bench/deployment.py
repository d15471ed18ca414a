"""What `bench plan` is told of a deployment, and the costs that follow from it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from minispec.api.errors import ConfigError
from minispec.api.options import option
from minispec.bench.loads import parse_numbers
from minispec.bench.simulate import System
from minispec.bench.traces import read_trace
from minispec.config.base import Config
from minispec.config.curves import Curve, curve, parse_points
from minispec.engine.runner import roofline
from minispec.engine.runner.roofline import CARDS, Roofline
from minispec.spec.policy.builtin import POLICIES

METHODS = ("plain", "standalone", *POLICIES)
USUAL_ACCEPTANCE = 0.8  # no config tells it
INPUT_LEN = 1024
FOR_A_GPU = (
    *("model", "draft_model", "input_len", "shared_prefix_len", "tensor_parallel_size"),
    *("bandwidth_share", "arithmetic_share"),
)


@dataclass(frozen=True)
class PlanConfig(Config):
    """The deployment."""

    trace: str | None = option(None, "take the next three, where not given, from this trace")
    target_ms: str | None = option(None, "a pass by its tokens, like 1:160,4:170,64:900, or flat")
    drafter_ms: str | None = option(None, "a draft step by its sequences, likewise")
    acceptance: Any = option(
        None, f"how often a guess is right, or a list (default with --gpu: {USUAL_ACCEPTANCE})"
    )
    link_latency_ms: float = option(0.0, "of a round trip", ge=0)
    targets: int = option(1, "that share the drafter; speeds are for each", ge=1, le=64)
    methods: str = option(",".join(METHODS), "a comma-separated list; a policy as module:Class")
    num_speculative_tokens: str = option("1,2,3,4,6", "the draft lengths to choose from")
    concurrency: str = option("1", "a comma-separated list of batch sizes")
    request_rate: float | None = option(None, "requests a second, in place of --concurrency", gt=0)
    max_num_seqs: int = option(128, "the largest batch at that rate", ge=1, le=4096)
    output_len: int = option(256, "tokens in an answer", ge=1)
    prefill_ms: float | None = option(
        None, "the target's time for a prompt (default: derived with --gpu, else 0)", ge=0
    )
    target_cost: float | None = option(None, "of a target, for an hour", ge=0)
    drafter_cost: float = option(0.0, "of a remote drafter, for an hour", ge=0)

    gpu: str | None = option(None, "derive the costs for this card", choices=tuple(CARDS))
    model: str | None = option(None, "for --gpu: a hub name or folder; only its config is read")
    draft_model: str | None = option(None, "likewise")
    input_len: int = option(INPUT_LEN, "for --gpu: tokens in a prompt", ge=1)
    shared_prefix_len: int = option(0, "of those, the same in all prompts, and so cached", ge=0)
    tensor_parallel_size: int = option(1, "for --gpu: the cards of a target", ge=1)
    bandwidth_share: float = option(
        roofline.BANDWIDTH_SHARE, "of the card's bandwidth, that kernels reach", gt=0, le=1
    )
    arithmetic_share: float = option(
        roofline.ARITHMETIC_SHARE, "of its arithmetic rate, likewise", gt=0, le=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in () if self.gpu else FOR_A_GPU:
            if getattr(self, name) != getattr(PlanConfig, name):
                raise ConfigError(f"--{name.replace('_', '-')} needs --gpu: {', '.join(CARDS)}")
        if self.gpu and not self.model:
            raise ConfigError("--gpu needs --model")
        if self.model and self.target_ms:
            raise ConfigError("--model and --target-ms both give the target's costs; drop one")
        if self.draft_model and self.drafter_ms:
            raise ConfigError("--draft-model and --drafter-ms both give the drafter's; drop one")
        if self.shared_prefix_len >= self.input_len:
            raise ConfigError("--shared-prefix-len is a part of --input-len, and so is less")

    @property
    def acceptances(self) -> Sequence[float | None]:
        if self.acceptance is None:
            return [None]
        return parse_numbers("--acceptance", str(self.acceptance), most=1)


@dataclass(frozen=True)
class Deployment:
    system: System
    prefill_s: float = 0.0
    max_batch: int | None = None  # that the target's KV pool holds


def deployments(
    config: PlanConfig, drafting: bool, acceptance: float | None
) -> tuple[Deployment, Deployment]:
    """With a target that has its device to itself, and with the draft model beside it."""
    passes, steps, traced = _fit(config.trace) if config.trace else ({}, {}, None)
    passes = parse_points("--target-ms", config.target_ms) or passes
    steps = parse_points("--drafter-ms", config.drafter_ms) or steps
    acceptance = traced if acceptance is None else acceptance
    if config.gpu:
        if drafting and not (config.draft_model or config.drafter_ms):
            raise ConfigError("every method but plain needs --draft-model or --drafter-ms")
        acceptance = USUAL_ACCEPTANCE if acceptance is None else acceptance
        return _derive(config, curve(steps), acceptance)
    if not passes or (drafting and (not steps or acceptance is None)):
        raise ConfigError(
            "give --target-ms, --drafter-ms and --acceptance; or a --trace with drafts; "
            "or --model, --draft-model and --gpu"
        )
    system = _system(config, curve(passes), curve(steps), acceptance or 0.0)
    both = Deployment(system, (config.prefill_ms or 0) / 1000)
    return both, both


def _system(config: PlanConfig, target_s: Curve, drafter_s: Curve, acceptance: float) -> System:
    return System(target_s, drafter_s, acceptance, config.link_latency_ms / 1000, config.targets)


def _derive(config: PlanConfig, steps: Curve, acceptance: float) -> tuple[Deployment, Deployment]:
    """`steps` stands in for a missing `--draft-model`."""
    assert config.model
    target = _roofline(config, config.model, config.tensor_parallel_size)
    context = config.input_len + config.output_len / 2  # on average, while a request decodes
    prompt = config.input_len, config.shared_prefix_len
    system = _system(config, target.pass_s, steps, acceptance)
    system = replace(system, context_s=target.context_s(context))
    prefill_s = target.prefill_s(*prompt) if config.prefill_ms is None else config.prefill_ms / 1000
    alone = Deployment(system, prefill_s, _max_batch(config, [target]))
    if not alone.max_batch:
        raise ConfigError(
            f"{config.model} takes {target.weight_bytes / 1e9:.0f} GB of each {config.gpu}, which "
            f"leaves no room for a request of {config.input_len + config.output_len} tokens; "
            "raise --tensor-parallel-size"
        )
    if not config.draft_model:
        return alone, alone

    drafter = _roofline(config, config.draft_model, 1)
    system = replace(system, drafter_s=lambda n: drafter.pass_s(n) + drafter.context_s(n * context))
    both_prefills_s = prefill_s + drafter.prefill_s(*prompt)
    beside = Deployment(system, both_prefills_s, _max_batch(config, [target, drafter]))
    return replace(alone, system=system), beside


def _roofline(config: PlanConfig, model: str, ranks: int) -> Roofline:
    # These import transformers.
    from minispec.engine.model.architecture import check_divisible, read_architecture
    from minispec.engine.model.files import ModelFiles

    arch = read_architecture(ModelFiles(model))
    check_divisible(arch, ranks)
    card = CARDS[config.gpu or ""].reached(config.bandwidth_share, config.arithmetic_share)
    return Roofline(arch, card, ranks)


def _max_batch(config: PlanConfig, models: list[Roofline]) -> int:
    """How many requests of full length fit beside the weights of these models, on one card."""
    tokens = roofline.pool_tokens(models) - config.shared_prefix_len
    return max(0, int(tokens / (config.input_len - config.shared_prefix_len + config.output_len)))


def _fit(path: str) -> tuple[dict[int, float], dict[int, float], float | None]:
    """A pass's time by its tokens, a draft step's by its sequences, and the acceptance."""
    rounds = [each for each in read_trace(path) if not (each.prefill or each.warm_up)]
    passes, steps = defaultdict(list), defaultdict(list)
    for each in rounds:
        passes[each.tokens].append(each.verify_s)
        for _, seconds in each.drafter_steps:
            steps[max(1, len(each.drafted))].append(seconds)
    pairs = [pair for each in rounds for pair in zip(each.depth, each.accepted, strict=True)]
    judged = sum(min(depth, accepted + 1) for depth, accepted in pairs)
    return (
        {count: statistics.mean(times) for count, times in passes.items()},
        {count: statistics.mean(times) for count, times in steps.items()},
        sum(accepted for _, accepted in pairs) / judged if judged else None,
    )
