"""A step that is launched before the last is read changes no output. A CPU stands in for a GPU."""

import random

import pytest
import torch

from minispec import LLM, Proposer
from minispec.config import DrafterConfig
from minispec.engine.runner.runner import Runner
from minispec.engine.sampling import picks
from tests.support.engines import (
    EXACT,
    Oracle,
    generate,
    greedy,
    make_engine,
    random_prompts,
    token_ids,
)
from tests.support.grammars import FORMS
from tests.support.models import make_model, reference_greedy, save_model
from tests.support.world import Network, World

PROMPTS = random_prompts([3, 9, 14, 22, 5, 30])
SETTINGS = [
    {},
    {"logprobs": 2, "n": 2, "temperature": 1.0, "seed": 1},
    {"temperature": 2.0, "top_p": 0.6, "seed": 2},
    {"stop_token_ids": range(20, 60), "min_tokens": 3},
    {"stop": ["e", "a", "t"]},
    {"logit_bias": {7: 3.0}},
]
WAITING = [
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0},
    {"prompt_logprobs": 1},
    {"structured_outputs": FORMS[0], "ignore_eos": False},
]


@pytest.fixture(autouse=True)
def fed(monkeypatch):
    """How many tokens each pass took from the device."""
    counts, forward = [], Runner.forward
    monkeypatch.setattr(Runner, "asynchronous", True)
    monkeypatch.setattr(Runner, "forward", lambda s, b: counts.append(b.num_fed) or forward(s, b))
    monkeypatch.setattr("minispec.engine.device.collector.calm", lambda: lambda: None)
    return counts


def seen(result):
    def ranked(rows):
        return [row and list(row) for row in rows]

    return ranked(result.prompt_logprobs or ()), [
        (o.token_ids, o.text, o.finish_reason, o.stop_reason, ranked(o.logprobs or ()))
        for o in result.outputs
    ]


@pytest.mark.parametrize("seed", range(12))
def test_arrivals_aborts_preemption_and_redraws_change_nothing(target, monkeypatch, fed, seed):
    monkeypatch.setattr(picks, "CANDIDATES", 40)  # so that top-p often keeps more
    rng = random.Random(seed)
    settings = SETTINGS + WAITING * (seed % 2)
    cases = [(rng.choice(PROMPTS), greedy(rng.randint(3, 25), **each)) for each in settings * 2]
    rng.shuffle(cases)
    expected = generate(make_engine(target), *map(list, zip(*cases, strict=True)))
    assert not any(fed), "`step` keeps its meaning"
    engine = make_engine(
        target,
        num_kv_blocks=rng.choice([16, 256]),
        max_num_batched_tokens=rng.choice([8, 512]),
        max_num_seqs=rng.choice([3, 64]),
    )
    results, aborted = [], set()
    while len(results) < len(cases) or engine.has_unfinished_requests():
        if len(results) < len(cases) and rng.random() < 0.4:
            results.append(engine.add_request(str(len(results)), *cases[len(results)]))
        if results and rng.random() < 0.03:
            aborted.add(number := rng.randrange(len(results)))
            engine.abort(str(number))
        if rng.random() < 0.1:
            engine.step()
        else:
            engine.step_overlapped(lambda results: None)
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if number not in aborted:
            assert seen(result) == seen(wanted)
        for tokens, whole in zip(token_ids([result]), token_ids([wanted]), strict=True):
            assert tokens == whole[: len(tokens)]
    assert any(fed) and engine.pool.usage == 0 and not any(engine.pool.owners)
    # The prefix cache now holds these answers, and no placeholder's KV.
    longer = [prompt + token_ids([r])[0] for (prompt, _), r in zip(cases, results, strict=True)]
    again = generate(engine, longer, greedy(3))
    assert token_ids(again) == token_ids(generate(make_engine(target), longer, greedy(3)))


@pytest.mark.parametrize("ranks", [1, 2])
def test_tokens_equal_transformers(target, fed, ranks):
    with LLM(target, **EXACT, tensor_parallel_size=ranks) as llm:
        results = llm.generate(PROMPTS, greedy(20), use_tqdm=False)
    assert token_ids(results) == [reference_greedy(target, prompt, 20) for prompt in PROMPTS]
    assert fed == [0] + [len(PROMPTS)] * 19


def test_a_row_of_nans_fails_only_its_request(tmp_path):
    model, prompt = make_model(), PROMPTS[0]
    whole = reference_greedy(save_model(tmp_path / "sound", model), prompt, 8)
    model.model.embed_tokens.weight.data[whole[3]] = torch.nan
    folder, outcomes = save_model(tmp_path / "damaged", model), []
    for step in (lambda engine: engine.step(), lambda engine: engine.step_overlapped(len)):
        engine = make_engine(folder)
        results = [engine.add_request(str(n), p, greedy(8)) for n, p in enumerate(PROMPTS)]
        while engine.has_unfinished_requests():
            step(engine)
        outcomes.append(list(map(seen, results)))
    reasons = [result.outputs[0].finish_reason for result in results]
    assert outcomes[0] == outcomes[1] and reasons[0] == "error" and "length" in reasons


def test_a_proposer_may_take_over_with_a_step_in_flight(target):
    engine, expected = make_engine(target), reference_greedy(target, PROMPTS[1], 20)
    result = engine.add_request("a", PROMPTS[1], greedy(20))
    for proposer in (Proposer(), Oracle(PROMPTS[1] + expected), Proposer(), Proposer()):
        engine.use(proposer)
        engine.step_overlapped(len)
    while engine.has_unfinished_requests():
        engine.step_overlapped(len)
    assert token_ids([result]) == [expected] and engine.stats.speculation.accepted


def test_steps_fly_without_a_drafter_and_while_auto_rests_a_useless_one(target, tmp_path):
    world = World(target, speculative={"policy": "auto"})
    result = world.engine.add_request("a", PROMPTS[1], greedy(110))

    def flying_share(steps):
        flown = 0
        for _ in range(steps):
            world.engine.step_overlapped(len)
            flown += bool(world.engine._flying)
        return flown / steps

    assert flying_share(10) == 1
    world.add_drafter(save_model(tmp_path, noise=30), connect=False)
    assert 0.5 < flying_share(80) < 0.9 and world.proposer.rests
    generate(world.engine, [], [])
    assert token_ids([result]) == [reference_greedy(target, PROMPTS[1], 110)]


def test_a_new_proposer_leaves_no_last_token_unwritten(target):
    engine = make_engine(target)
    result = engine.add_request("a", PROMPTS[0], greedy(2))
    engine.step_overlapped(len)
    engine.use(Proposer())
    assert result.finished and token_ids([result]) == [reference_greedy(target, PROMPTS[0], 2)]


def test_the_next_step_reads_the_token_of_an_acceptance_rule(target):
    with LLM(target, **EXACT) as llm:
        llm.engine.acceptance_rule = lambda trial: ([], 5)
        [result] = llm.generate(PROMPTS[0], greedy(9), use_tqdm=False)
        llm.engine.acceptance_rule, longer = None, PROMPTS[0] + token_ids([result])[0]
        [after] = llm.generate(longer, greedy(4), use_tqdm=False)  # from the prefix cache
    assert longer[-8:] == [5] * 8 and token_ids([after]) == [reference_greedy(target, longer, 4)]


def test_steps_go_on_after_one_that_broke_off(target):
    def fail(results):
        raise KeyboardInterrupt

    engine = make_engine(target)
    result = engine.add_request("a", PROMPTS[1], greedy(12))
    for _ in range(3):
        engine.step_overlapped(len)
        with pytest.raises(KeyboardInterrupt):
            engine.step_overlapped(fail)
    while engine.has_unfinished_requests():
        engine.step_overlapped(len)
    assert token_ids([result]) == [reference_greedy(target, PROMPTS[1], 12)]


def test_the_warm_up_times_passes_that_the_model_can_run_and_spoils_no_cached_prefix(target, fed):
    engine = make_engine(target, num_kv_blocks=7, max_num_seqs=5, max_model_len=30)
    expected = token_ids(generate(engine, [PROMPTS[1]], greedy(8)))
    assert list(engine.pass_costs.by_tokens) == [1, 16, 64, 91, 128]
    assert token_ids(generate(engine, [PROMPTS[1]], greedy(8))) == expected
    assert engine.pool.usage == 0


@pytest.mark.parametrize("blocks", [28, 256])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 3}], ids=str)
@pytest.mark.parametrize("remote", [False, True])
def test_a_drafter_in_flight_guesses_what_the_target_picks(target, fed, remote, sampling, blocks):
    """The drafter is the target's own model, so a wrong token or position would be rejected."""
    params, drafts = greedy(24, **sampling), {"policy": "ordinary", "draft_timeout_ms": 10_000}
    expected = token_ids(generate(make_engine(target), PROMPTS, params))
    if remote:
        world = World(target, speculative=drafts)
        world.network = Network(jitter_s=0.004)
        world.add_drafter(target, 0.002, DrafterConfig(max_branches=0), num_kv_blocks=blocks)
        results, totals = generate(world.engine, PROMPTS, params), world.engine.stats.speculation
    else:
        with LLM(target, drafts | {"model": target, "num_kv_blocks": blocks}, **EXACT) as llm:
            results, totals = llm.generate(PROMPTS, params, False), llm.engine.stats.speculation
    assert token_ids(results) == expected
    assert totals.accepted == totals.drafted > 30 and sum(fed) > 20
