"""How often a drafter's first choice is the target's greedy token, with or without n-grams."""

import itertools

import torch

from minispec import LLM, SamplingParams
from minispec.bench.report import table
from minispec.bench.workloads import Workload
from minispec.config import EngineConfig
from minispec.engine.batch import Batch
from minispec.engine.core import Engine
from minispec.flags import Parser, from_flags, run_command
from minispec.spec.target.ngram import Index

UNSURE = 0.5


@torch.inference_mode()
def choices(engine: Engine, group: list[tuple[list[int], list[int]]]):
    """The model's (token, confidence) at each answer's positions. The group shares its passes."""
    size, found = engine.pool.block_size, [[] for _ in group]
    tables = [engine.pool.allocate(len(prompt + answer) // size + 1) for prompt, answer in group]
    for (prompt, _), blocks in zip(group, tables, strict=True):
        (batch := Batch()).add(prompt[:-1], 0, blocks, 1)
        engine.runner.forward(batch)
    for step in range(max(len(answer) for _, answer in group)):
        batch, live = Batch(), [i for i, (_, answer) in enumerate(group) if step < len(answer)]
        for i in live:
            prompt, answer = group[i]
            position = len(prompt) - 1 + step
            batch.add([(prompt + answer)[position]], position, tables[i], 1)
        confidences, tokens = engine.runner.forward(batch).softmax(-1).max(-1)
        for i, token, confidence in zip(live, tokens.tolist(), confidences.tolist(), strict=True):
            found[i].append((token, confidence))
    return itertools.chain(*found)


def lookups(prompt: list[int], answer: list[int]) -> list[list[int]]:
    index = Index()
    return [index.continuation(prompt + answer[:step], 1) for step in range(len(answer))]


def compare(model: str, pairs: list[tuple[list[int], list[int]]]) -> None:
    truth = [token for _, answer in pairs for token in answer]
    looked = [found for pair in pairs for found in lookups(*pair)]
    rows = []
    for quantization, size in ((None, len(pairs)), ("int8", len(pairs)), ("int8", 1)):
        engine = Engine(EngineConfig(model, quantization=quantization))
        groups = [pairs[start : start + size] for start in range(0, len(pairs), size)]
        own = [choice for group in groups for choice in choices(engine, group)]
        row = {"weights": quantization or "float16", "rows a pass": size}
        for name, below in (("model", 0), ("n-gram first", 2), ("n-gram if unsure", UNSURE)):
            right = [
                (found[0] if found and confidence < below else token) == true
                for (token, confidence), found, true in zip(own, looked, truth, strict=True)
            ]
            row[name] = f"{sum(right) / len(right):.3f}"
        rows.append(row)
    print(f"{len(truth)} positions")
    print(table(rows))


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True)
    parser.add_config(Workload)
    args = parser.parse_args()
    workload = from_flags(Workload, args)
    with LLM(args.model) as llm:
        params = SamplingParams(temperature=0, max_tokens=workload.max_tokens)
        results = llm.chat(workload.conversations(), params)
    compare(args.draft_model, [(r.prompt_token_ids, r.outputs[0].token_ids) for r in results])


if __name__ == "__main__":
    run_command(main)
