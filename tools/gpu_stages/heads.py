"""The jobs `parity:heads` and `speed:heads`: their graphs against eager passes, and their cost."""

import functools
import tempfile
from pathlib import Path

from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.core import Engine
from minispec.spec.heads.proposer import HeadProposer
from tests.spec.heads.support import (
    KINDS,
    head_files,
    record_proposals,
    save_head,
    tokens_of,
    use_head,
)
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import save_model
from tools.gpu_stages.stage import CONFIGS, Stage

TARGET = "Qwen3-8B"
SHAPES = {  # the depth and the nodes of a chain and of a tree
    "eagle3": [(7, None), (8, 59)],
    "dflash": [(15, None), (15, 127)],
    "dspark": [(7, None), (7, 31)],
    "jetspec": [(15, None), (15, 127)],
}


def tiny_heads(folder: Path) -> tuple[str, dict[str, str]]:
    target, heads = save_model(folder / "target", tokenizer=False), {}
    for kind in KINDS:
        (folder / kind).mkdir()
        heads[kind] = save_head(folder / kind, *head_files(target, kind))
    return target, heads


def compare(stage: Stage) -> None:
    prompts, params = (
        random_prompts([5, 9, 14]),
        [greedy(4, temperature=t, seed=1) for t in range(3)],
    )
    with tempfile.TemporaryDirectory() as folder:
        target, heads = tiny_heads(Path(folder))
        options = {"device": stage.device.type, "max_num_seqs": 4, "max_num_batched_tokens": 64}
        engines = [make_engine(target, enforce_eager=eager, **options) for eager in (False, True)]
        plain = token_ids(generate(engines[1], prompts, params))
        for kind, head in heads.items():
            found = []
            for engine in engines:
                use_head(engine, head, tree_nodes=6)
                proposals = record_proposals(engine)
                tokens = token_ids(generate(engine, prompts, params))
                found.append((tokens, [tokens_of(own) for own in proposals.values()]))
            same = found[0] == found[1] and found[0][0] == plain
            stage.require(
                f"{kind}, trees", same, "graphs" if engines[0].runner.graphs else "no graphs"
            )
        if stage.on_gpu:
            in_bfloat16(stage, make_engine(target, dtype="auto", **options), engines[1], heads)


def in_bfloat16(stage: Stage, rounded: Engine, exact: Engine, heads: dict[str, str]) -> None:
    """Rounding may break a near tie, so only most of the first drafts must be float32's."""
    for kind, head in heads.items():
        firsts = []
        for engine in (rounded, exact):
            use_head(engine, head, tree_nodes=6)
            proposals = record_proposals(engine)
            generate(engine, random_prompts([9] * 32), greedy(3, logit_bias={7: 100}))
            firsts.append([proposals[name][0][0].token for name in sorted(proposals)])
        share = sum(ours == theirs for ours, theirs in zip(*firsts, strict=True)) / 32
        stage.require(
            f"{kind}, bfloat16", share >= 0.75, f"{share:.0%} of first drafts are float32's"
        )


def measure(stage: Stage) -> None:
    """Dummy weights are never accepted, so this is the time of drafting and no speed-up."""
    name = TARGET if stage.on_gpu else "tiny"
    with tempfile.TemporaryDirectory() as folder:
        target, heads = tiny_heads(Path(folder))
        if stage.on_gpu:
            target, heads = str(CONFIGS / TARGET), {k: CONFIGS / f"{TARGET}-{k}" for k in KINDS}
        config = EngineConfig(
            target,
            device=stage.device.type,
            load_format="dummy",
            max_num_seqs=128,
            num_kv_blocks=8192,
        )
        engine = Engine(config)
        for kind, head in heads.items():
            for depth, nodes in SHAPES[kind]:
                settings = {"num_speculative_tokens": depth, "tree_nodes": nodes}
                speculative = SpeculativeConfig(model=head, policy="ordinary", **settings)
                engine.use(HeadProposer(config, speculative))
                times = [
                    drafting_ms(stage, engine, n) for n in ((1, 32, 128) if stage.on_gpu else (2,))
                ]
                shape = f"tree of {nodes}" if nodes else f"chain of {depth}"
                stage.report(
                    f"{name}, {kind}, {shape}", f"ms to draft, by streams: {','.join(times)}"
                )


def drafting_ms(stage: Stage, engine: Engine, streams: int) -> str:
    for index, prompt in enumerate(random_prompts([512 if stage.on_gpu else 4] * streams)):
        engine.add_request(str(index), prompt, greedy(256))
    while engine.scheduler.num_decoding < streams:
        engine.step()
    seconds = stage.seconds(
        functools.partial(engine.proposer.propose, list(engine.scheduler.running))
    )
    for index in range(streams):
        engine.abort(str(index))
    return f"{streams}:{seconds * 1e3:.2f}"
