"""`auto` with a real head that gains little, on a clock that charges what a CPU does."""

import json

from tests.spec.heads.support import SHARED, needs_shared, use_head
from tests.support.engines import generate, greedy, make_engine

pytestmark = needs_shared


def speed(engine, now_s, prompts, **settings):
    use_head(engine, SHARED / "smollm2-135m-eagle3", **settings)
    head, started_s = engine.proposer.head, now_s[0]

    def draft(requests, reach, draft=head.draft):
        now_s[0] += 0.0007 + 0.0012 * reach.depth
        return draft(requests, reach)

    head.draft = draft
    results = [generate(engine, [prompt], greedy(128, ignore_eos=False))[0] for prompt in prompts]
    return sum(len(each.outputs[0].token_ids) for each in results) / (now_s[0] - started_s)


def test_auto_keeps_up_with_the_best_fixed_length(real):
    now_s = [0.0]
    engine = make_engine(real, clock=lambda: now_s[0], dtype="auto")

    def forward(batch, forward=engine.runner.forward):
        now_s[0] += 0.0157 + 0.0013 * min(len(batch.tokens), 64)
        return forward(batch)

    engine.runner.forward = forward
    lines = (SHARED.parent / "data" / "gsm8k.jsonl").read_text().splitlines()[:3]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    tokenizer = engine.tokenizer
    prompts = [tokenizer.encode(tokenizer.render_chat(chat, {}), False) for chat in chats]
    best = max(speed(engine, now_s, prompts, num_speculative_tokens=n) for n in (1, 2))
    assert speed(engine, now_s, prompts, policy="auto") >= 0.97 * best
