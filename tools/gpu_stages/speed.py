"""Decoding at the published shapes, with dummy weights and default flags, beside the floor.

The floor of a step is the longer of reading its weights and KV once, and of its arithmetic.
"""

import dataclasses
import itertools
import tempfile
from typing import NamedTuple

import torch
import transformers

from minispec import SamplingParams
from minispec.assemble import share_gpu
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.batch import Batch
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer
from minispec.spec.target.local import LocalProposer
from tests.support.engines import random_prompts
from tests.support.models import save_model
from tools.gpu_stages import heads
from tools.gpu_stages.stage import CONFIGS, Stage, run_jobs

SMALL, LARGE = "Qwen3-0.6B", "Qwen3-32B"
ACCEPTANCE = 0.8
FLOOR_GOAL, SPEEDUP_GOAL = 1.3, 2.3  # for the large model and one stream
POLICIES = {"standalone": "ordinary", "auto": "auto"}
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


def tokens_per_s(stage: Stage, engine: Engine, load: Load) -> float:
    """From when every stream has its first token until one has its last."""
    params = SamplingParams(
        temperature=0, max_tokens=load.output, ignore_eos=True, logit_bias={10: 100}
    )
    results = [
        engine.add_request(next(REQUEST_IDS), prompt, params)
        for prompt in random_prompts([load.prompt] * load.streams)
    ]
    while not all(result.outputs[0].token_ids for result in results):
        engine.step()
    started, before = stage.now(), engine.stats.generation_tokens
    while not any(result.finished for result in results):
        engine.step()
    speed = (engine.stats.generation_tokens - before) / (stage.now() - started)
    for result in results:
        engine.abort(result.request_id)
    return speed


def floor_s(stage: Stage, engine: Engine, load: Load) -> float:
    arch, shape = engine.runner.arch, engine.runner.model.cache_shape
    rows = 2 * (arch.num_heads + arch.num_kv_heads) * arch.head_dim + 3 * arch.mlp_size
    weights = (arch.num_layers * rows + arch.vocab_size) * arch.hidden_size
    kv = load.streams * (load.prompt + load.output / 2) * shape.elements_per_token
    reading_s = 2 * (weights + kv) / stage.bytes_per_s
    return max(reading_s, 2 * weights * load.streams / stage.flops_per_s)


def plain(stage: Stage, name: str, engine: Engine, load: Load) -> float:
    load = load._replace(output=min(load.output, 96))
    tokens_per_s(stage, engine, load._replace(output=4))
    speed = tokens_per_s(stage, engine, load)
    step_s, floor = load.streams / speed, floor_s(stage, engine, load)
    check = f"{name}, plain, {load.label}"
    result = f"{speed:.1f} tokens/s, {step_s * 1e3:.2f} ms a step, {step_s / floor:.2f}x the floor"
    if name == LARGE and load.streams == 1:
        stage.aim(check, step_s <= FLOOR_GOAL * floor, result)
    else:
        stage.report(check, result)
    return speed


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
    passes(stage, SMALL, engine)
    for load in loads:
        plain(stage, SMALL, engine, load)


def with_drafter(stage: Stage, config: EngineConfig, drafter: str, loads: list[Load]) -> None:
    speculative = SpeculativeConfig(model=drafter, synthetic_acceptance=ACCEPTANCE)
    config, speculative = share_gpu(config, speculative)
    draft_engine = start(stage, "its drafter", speculative.engine_config(config))
    engine = start(stage, LARGE, config)
    passes(stage, LARGE, engine)
    for load in loads:
        engine.use(Proposer())
        plain_speed = plain(stage, LARGE, engine, load)
        for method, policy in POLICIES.items():
            engine.use(LocalProposer(dataclasses.replace(speculative, policy=policy), draft_engine))
            tokens_per_s(stage, engine, load._replace(output=min(load.output, 48)))
            speed = tokens_per_s(stage, engine, load)
            check = f"{LARGE}, {method}, {load.label}"
            result = f"{speed:.1f} tokens/s, {speed / plain_speed:.2f}x plain"
            if method == "auto" and load.streams == 1:
                stage.aim(check, speed >= SPEEDUP_GOAL * plain_speed, result)
            else:
                stage.report(check, result)
    if stage.on_gpu:
        largest_step(stage, engine)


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
        config = EngineConfig(model, device=stage.device.type, load_format="dummy")
        if job == "small":
            alone(stage, config, loads)
        else:
            with_drafter(stage, config, folders[SMALL], loads)


if __name__ == "__main__":
    run_jobs(measure)
