"""Decoding at the published shapes, with dummy weights and default flags, beside the floor.

The floor of a step is the longer of reading its weights and KV once, and of its arithmetic.
"""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import msgspec
import torch
import transformers

from minispec import RequestOutput, SamplingParams
from minispec.assemble import build_proposer, share_gpu
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.batch import Batch
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer
from minispec.engine.runner import roofline
from minispec.engine.runner.simulated import PREFERRED_TOKEN
from minispec.spec.target import session
from minispec.spec.target.local import LocalProposer
from tests.support.engines import random_prompts
from tests.support.models import save_model
from tools.gpu_stages import heads
from tools.gpu_stages.kernel_times import report_kernels
from tools.gpu_stages.stage import CONFIGS, Stage, run_jobs

SMALL, LARGE = "Qwen3-0.6B", "Qwen3-32B"
ACCEPTANCE = 0.8
FLOOR_GOAL, SPEEDUP_GOAL, FP8_GOAL = 1.3, 2.3, 1.6  # for the large model and one stream
POLICIES = {"standalone": "ordinary", "auto": "auto"}
SIMULATED_CARD, SIMULATED_ACCEPTANCE = "h200", 0.84
REQUEST_IDS = map(str, itertools.count())


class Load(NamedTuple):
    streams: int
    prompt: int  # tokens
    output: int

    @property
    def label(self) -> str:
        return "1 stream" if self.streams == 1 else f"{self.streams} streams"


# Each fits the pool of about 13,000 tokens that the pair has on an 80 GB card. One stream needs
# many rounds before its share of accepted drafts settles.
GPU_LOADS = [Load(1, 128, 1024), Load(32, 128, 192), Load(128, 16, 64)]
CPU_LOADS = [Load(2, 4, 24)]


def step(engine: Engine) -> None:
    """As `LLM` and the servers do it: a plain step is launched before the last one is read."""
    engine.step_overlapped(lambda _: None)


@contextlib.contextmanager
def decoding(engine: Engine, load: Load) -> Iterator[list[RequestOutput]]:
    """Streams that have their first token. The bias makes any two models agree."""
    params = SamplingParams(
        temperature=0, max_tokens=load.output, ignore_eos=True, logit_bias={PREFERRED_TOKEN: 100}
    )
    results = [
        engine.add_request(next(REQUEST_IDS), prompt, params)
        for prompt in random_prompts([load.prompt] * load.streams)
    ]
    try:
        while not all(result.outputs[0].token_ids for result in results):
            step(engine)
        yield results
    finally:
        for result in results:
            engine.abort(result.request_id)


def tokens_per_s(engine: Engine, load: Load) -> float:
    """Until one stream has its last token."""
    with decoding(engine, load) as results:
        # A step's results are written during the next, and the next may be on the device already.
        # So this counts the requests' own tokens, and does not wait for the device.
        texts = [request.tokens for request in engine.scheduler.running]
        started, before = time.perf_counter(), sum(map(len, texts))
        while not any(result.finished for result in results):
            step(engine)
        return (sum(map(len, texts)) - before) / (time.perf_counter() - started)


def profile(stage: Stage, check: str, engine: Engine, load: Load) -> None:
    load = load._replace(output=max(load.output, 64))  # no stream may end meanwhile
    with stage.attempt(check), decoding(engine, load):
        report_kernels(stage, f"{check}, {load.label}", functools.partial(step, engine))


def floor_s(stage: Stage, engine: Engine, load: Load) -> float:
    arch, shape = engine.runner.arch, engine.runner.model.cache_shape
    rows = 2 * (arch.num_heads + arch.num_kv_heads) * arch.head_dim + 3 * arch.mlp_size
    weights = (arch.num_layers * rows + arch.vocab_size) * arch.hidden_size
    kv = load.streams * (load.prompt + load.output / 2) * shape.elements_per_token
    reading_s = 2 * (weights + kv) / stage.bytes_per_s
    return max(reading_s, 2 * weights * load.streams / stage.flops_per_s)


def plain(stage: Stage, name: str, engine: Engine, load: Load) -> float:
    load = load._replace(output=min(load.output, 96))
    tokens_per_s(engine, load._replace(output=4))
    speed = tokens_per_s(engine, load)
    step_s, floor = load.streams / speed, floor_s(stage, engine, load)
    check = f"{name}, plain, {load.label}"
    result = f"{speed:.1f} tokens/s, {step_s * 1e3:.2f} ms a step, {step_s / floor:.2f}x the floor"
    if name == LARGE and load.streams == 1:
        stage.aim(check, step_s <= FLOOR_GOAL * floor, result)
    else:
        stage.report(check, result)
    return speed


def speculating(engine: Engine, load: Load, plain_speed: float) -> tuple[float, str]:
    """The speed-up with the engine's proposer, and its row's result."""
    tokens_per_s(engine, load._replace(output=min(load.output, 48)))
    totals = engine.stats.speculation
    drafted, accepted = totals.drafted, totals.accepted
    speed = tokens_per_s(engine, load)
    drafts = f"{totals.accepted - accepted} of {totals.drafted - drafted} drafts accepted"
    return speed / plain_speed, f"{speed:.1f} tokens/s, {speed / plain_speed:.2f}x plain, {drafts}"


def costs(stage: Stage, name: str, engine: Engine) -> None:
    """What the warm-up measured, beside what a simulated card of this kind would take."""
    runner = engine.runner
    measured = engine.pass_costs
    device = torch.cuda.get_device_name().lower() if stage.on_gpu else ""
    kind = next((kind for kind in roofline.CARDS if kind in device), SIMULATED_CARD)
    card = roofline.CARDS[kind].reached(roofline.BANDWIDTH_SHARE, roofline.ARITHMETIC_SHARE)
    model = roofline.Roofline(runner.arch, card)
    predicted = {size: model.pass_s(size) for size in measured.by_tokens}, model.context_s(1)
    for source, (by_tokens, token_s) in {
        "warm-up": measured,
        f"{kind} roofline": predicted,
    }.items():
        points = ",".join(f"{size}:{seconds * 1e3:.2f}" for size, seconds in by_tokens.items())
        stage.report(f"{name}, ms by the {source}", f"{points}; {token_s * 1e9:.0f} ns a KV token")


def passes(stage: Stage, name: str, engine: Engine) -> None:
    """The device's time alone, by tokens, as `simulated_pass_ms` takes it."""
    points, blocks = [], list(range(-(-80 // engine.runner.block_size)))
    for count in (1, 8, 32, 128, 256, 512, 1024) if stage.on_gpu else (1, 8):
        batch, size = Batch(), -(-count // 128)
        for _ in range(count // size):
            batch.add([10] * size, 64, blocks, size)
        seconds = stage.seconds(lambda batch=batch: engine.runner.forward(batch), 2)
        points.append(f"{count}:{seconds * 1e3:.2f}")
    engine.pool.forget_cached()
    stage.report(f"{name}, ms a pass", ",".join(points))


def start(stage: Stage, name: str, config: EngineConfig) -> Engine:
    started = stage.now()
    engine = Engine(config)
    tokens = engine.runner.num_blocks * engine.runner.block_size
    stage.report(f"{name}, start", f"{stage.now() - started:.1f} s, a pool of {tokens:,} tokens")
    return engine


def alone(stage: Stage, config: EngineConfig, loads: list[Load]) -> None:
    engine = start(stage, SMALL, config)
    costs(stage, SMALL, engine)
    passes(stage, SMALL, engine)
    for load in loads:
        plain(stage, SMALL, engine, load)
    profile(stage, f"{SMALL}, a plain step", engine, loads[0])


def in_fp8(stage: Stage, config: EngineConfig, loads: list[Load]) -> None:
    loads = [load._replace(output=min(load.output, 96)) for load in loads]

    def speeds(name: str, **settings: str) -> list[float]:
        engine = start(stage, f"{LARGE}, {name}", dataclasses.replace(config, **settings))
        with contextlib.closing(engine):
            tokens_per_s(engine, loads[0]._replace(output=4))
            return [tokens_per_s(engine, load) for load in loads]

    for load, usual, fp8 in zip(
        loads, speeds("16 bits"), speeds("FP8", quantization="fp8"), strict=True
    ):
        check = f"{LARGE}, FP8, {load.label}"
        result = f"{fp8:.1f} tokens/s, {fp8 / usual:.2f}x 16 bits"
        if load.streams == 1:
            stage.aim(check, fp8 >= FP8_GOAL * usual, result)
        else:
            stage.report(check, result)


def with_drafter(stage: Stage, config: EngineConfig, drafter: str, loads: list[Load]) -> None:
    speculative = SpeculativeConfig(model=drafter, synthetic_acceptance=ACCEPTANCE)
    config, speculative = share_gpu(config, speculative)
    draft_engine = start(stage, "its drafter", speculative.engine_config(config))
    engine = start(stage, LARGE, config)
    costs(stage, LARGE, engine)
    passes(stage, LARGE, engine)

    def draft_locally(policy: str) -> None:
        engine.use(LocalProposer(dataclasses.replace(speculative, policy=policy), draft_engine))

    plain_speeds = {}
    for load in loads:
        engine.use(Proposer())
        plain_speeds[load] = plain(stage, LARGE, engine, load)
        for method, policy in POLICIES.items():
            draft_locally(policy)
            speedup, result = speculating(engine, load, plain_speeds[load])
            check = f"{LARGE}, {method}, {load.label}"
            if method == "auto" and load.streams == 1:
                stage.aim(check, speedup >= SPEEDUP_GOAL, result)
            else:
                stage.report(check, result)
    if stage.on_gpu:
        largest_step(stage, engine)
    with stage.attempt(f"{LARGE}, simulated drafter"):
        beside_simulated(stage, engine, drafter, plain_speeds)
    engine.use(Proposer())
    profile(stage, f"{LARGE}, a plain step", engine, loads[0])
    draft_locally("ordinary")
    profile(stage, f"{LARGE}, a standalone round", engine, loads[0])


def beside_simulated(
    stage: Stage, engine: Engine, drafter: str, plain_speeds: dict[Load, float]
) -> None:
    """As if the drafter had a GPU of its own. Its process uses only a CPU core."""
    describe = session.describe

    def without_bias(request):
        """It prefers that token anyway, and a bias would have it sample a whole vocabulary."""
        return msgspec.structs.replace(describe(request), logit_bias={})

    with mock.patch.object(session, "describe", without_bias):
        # On a CPU the target waits for each draft, or a tiny one would outrun its drafter.
        for policy in ("hybrid", "auto") if stage.on_gpu else ("ordinary",):
            speculative = SpeculativeConfig(
                method="remote",
                model=drafter,
                policy=policy,
                device="cpu",
                threads=1,
                simulated_gpu=SIMULATED_CARD,
                synthetic_acceptance=SIMULATED_ACCEPTANCE,
                draft_timeout_ms=None if stage.on_gpu else 60_000,
            )
            engine.use(build_proposer(engine.config, speculative))
            for load, plain_speed in plain_speeds.items():
                _, result = speculating(engine, load, plain_speed)
                stage.report(f"{LARGE}, simulated drafter, {policy}, {load.label}", result)
        profile(stage, f"{LARGE}, a remote round", engine, next(iter(plain_speeds)))


def largest_step(stage: Stage, engine: Engine) -> None:
    """Long prompts, and then the most rows that may be sampled, must fit the engine's share."""
    torch.cuda.reset_peak_memory_stats()
    params = SamplingParams(top_p=0.9, seed=1, max_tokens=12, ignore_eos=True, logprobs=1)
    speculative = dataclasses.replace(engine.proposer.config, policy="ordinary")
    engine.use(LocalProposer(speculative, engine.proposer.drafter.engine))
    for prompt in random_prompts([32] * engine.config.max_num_seqs):
        engine.add_request(next(REQUEST_IDS), prompt, params)
    while engine.has_unfinished_requests():
        engine.step()
    free, total = torch.cuda.mem_get_info()
    peak, share = torch.cuda.max_memory_allocated(), engine.config.gpu_memory_utilization * total
    result = (
        f"{peak / 1e9:.1f} GB of tensors in a share of {share / 1e9:.1f}, {free / 1e9:.1f} free"
    )
    stage.require("the pair's peak memory", peak <= share, result)


@torch.inference_mode()
def reference(stage: Stage, name: str, folder: str, loads: list[Load]) -> None:
    """`generate` with its defaults, less the time that it takes for the prompts alone."""
    with stage.device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
        )
    for load in loads:
        prompts = torch.tensor(random_prompts([load.prompt] * load.streams), device=stage.device)
        settings = {
            "attention_mask": torch.ones_like(prompts),
            "eos_token_id": [],
            "pad_token_id": 0,
        }
        counts, times = (17, 1, 17), []  # the first warms up every shape
        for count in counts:
            started = stage.now()
            model.generate(prompts, max_new_tokens=count, do_sample=False, **settings)
            times.append(stage.now() - started)
        speed = load.streams * (counts[2] - counts[1]) / (times[2] - times[1])
        stage.report(f"{name}, transformers, {load.label}", f"{speed:.1f} tokens/s")


def measure(stage: Stage, job: str) -> None:
    if job == "heads":
        heads.measure(stage)
        return
    loads = GPU_LOADS if stage.on_gpu else CPU_LOADS
    with tempfile.TemporaryDirectory() as tiny:
        folders = {name: str(CONFIGS / name) for name in (SMALL, LARGE)}
        if not stage.on_gpu:
            folders = dict.fromkeys(folders, save_model(tiny, tokenizer=False))
        if job == "transformers":
            for name, folder in folders.items():
                reference(stage, name, folder, loads)
            return
        _ = stage.bytes_per_s, stage.flops_per_s  # while there is memory to measure them in
        model = folders[SMALL if job == "small" else LARGE]
        threads = None if stage.on_gpu else 1  # on a busy CPU, more only wait for each other
        config = EngineConfig(model, device=stage.device.type, load_format="dummy", threads=threads)
        if job == "small":
            alone(stage, config, loads)
        elif job == "fp8":
            in_fp8(stage, config, loads)
        else:
            with_drafter(stage, config, folders[SMALL], loads)


if __name__ == "__main__":
    run_jobs(measure)
