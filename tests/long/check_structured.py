"""Do a real model's answers fit their schemas, and are they the same with and without drafts?"""

import json
import time
from collections import Counter
from unittest import mock

import jsonschema

from minispec import LLM, SamplingParams
from minispec.cli.flags import Parser, run_command
from minispec.engine.proposer import Proposer
from minispec.engine.sampling import penalties
from tests.long.schemas import VARIED


def answer(llm: LLM, **sampling) -> list[list]:
    """The choices for each schema."""
    chats = [[{"role": "user", "content": f"{task} Answer in JSON."}] for task, _ in VARIED]
    each = [SamplingParams(structured_outputs={"json": form}, **sampling) for _, form in VARIED]
    return [result.outputs for result in llm.chat(chats, each)]


def judge(output, schema: dict) -> str:
    if output.finish_reason == "length":
        return "cut by length"
    try:
        jsonschema.validate(
            json.loads(output.text), schema, format_checker=jsonschema.FormatChecker()
        )
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"{output.text!r}: {error}")
        return "invalid"
    return "valid"


def without_drafts(llm: LLM, runs: list[dict]) -> list[list[list]]:
    """Also says what the masks cost."""
    apply_masks, spent = penalties.apply_masks, Counter()

    def timed(logits, work):
        started_s = time.thread_time()
        apply_masks(logits, work)
        spent.update(seconds=time.thread_time() - started_s, rows=len(logits))

    llm.engine.use(Proposer())
    with mock.patch.object(penalties, "apply_masks", timed):
        answers = [answer(llm, **run) for run in runs]
    print(f"masks: {spent['seconds'] / spent['rows'] * 1e6:.0f} µs of CPU time a token")
    return answers


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=10, help="for each schema")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    greedy = {"temperature": 0, "max_tokens": args.max_tokens}
    seeded = {"temperature": 0.8, "seed": 0, "max_tokens": args.max_tokens}
    drafting = {"method": "draft_model", "model": args.draft_model, "policy": "ordinary"}
    drafting |= {"num_speculative_tokens": 3, "quantization": "int8", "num_kv_blocks": 512}
    with LLM(args.model, drafting, dtype="float32", num_kv_blocks=512, max_num_seqs=40) as llm:
        drafted = [answer(llm, **greedy), answer(llm, **seeded, n=args.samples)]
        print(llm.engine.stats.speculation)
        plain = without_drafts(llm, [greedy, seeded])
    failures = 0
    for name, ours, theirs in zip(("greedy", "seeded"), drafted, plain, strict=True):
        verdicts = Counter(
            judge(output, schema)
            for outputs, (_, schema) in zip(ours, VARIED, strict=True)
            for output in outputs
        )
        same = sum(a[0].token_ids == b[0].token_ids for a, b in zip(ours, theirs, strict=True))
        print(f"{name}: {dict(verdicts)}; {same} of {len(VARIED)} first choices as without drafts")
        failures += verdicts["invalid"] + len(VARIED) - same
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    run_command(main)
