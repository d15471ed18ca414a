"""`ngram` and `auto` copy from the context. `auto` reads a prompt only if the answer repays it."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minispec import LLM, Draft, SamplingParams
from minispec.bench.simulate import System, simulate
from minispec.config import SpeculativeConfig
from minispec.config.curves import curve
from minispec.engine.request import Request
from minispec.server.http import costs
from minispec.spec.policy.auto import Auto
from minispec.spec.policy.calibration import Calibration
from minispec.spec.policy.matches import PRIORS, WINDOW, Context, Match, MatchRecord
from minispec.spec.target.guesses import Guesses
from minispec.spec.target.ngram import NgramProposer
from minispec.spec.target.paths import Chooser
from tests.spec.policy.test_auto import STEPPED, models  # noqa: F401
from tests.support.engines import generate, greedy, random_prompts
from tests.support.models import VOCAB, make_model, reference_greedy, save_model
from tests.support.world import World


@given(st.lists(st.sampled_from([[0], [55_300], [151_935, 0], [0, 1, 2] * 6]), max_size=14))
def test_a_match_is_the_latest_of_the_longest(pieces):
    context, tokens = Context(), [7]
    for piece in pieces:
        tokens += piece
        found = [
            (length, end)
            for length in PRIORS
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        length, end = max(found, default=(0, len(tokens)))
        match = context.match(tokens, 5)
        assert (match.length, list(match.tokens)) == (length, (tokens[end:] * 5)[:5])


def looked_up(proposer, request):
    proposer.propose([request])
    return request.drafts


def ngram(**settings):
    return NgramProposer(SpeculativeConfig(method="ngram", num_speculative_tokens=3, **settings))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4], []),
        ([1], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 7, 7, 2, 3, 8, 8, 8, 1, 2, 3], [7, 7, 7]),
        ([1, 2, 5, 1, 2, 6, 6, 6, 1, 2], [6, 6, 6]),
        ([1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3, 4, 5, *[0] * WINDOW, 1, 2], [3, 4, 5]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_prompt_lookup_takes_the_longest_then_latest_match(tokens, expected):
    assert looked_up(ngram(), Request(tokens, 2 * WINDOW, None, None)) == expected


@given(
    st.lists(st.sampled_from([0, 1, 151_935]), max_size=40), st.integers(1, 4), st.integers(0, 4)
)
def test_prompt_lookup_keeps_to_its_lengths_as_a_sequence_grows(tokens, shortest, more):
    proposer = ngram(prompt_lookup_min=shortest, prompt_lookup_max=shortest + more)
    request = Request([], 40, None, None)
    for token in tokens:
        request.tokens.append(token)
        seen = request.tokens
        found = [
            (length, end)
            for length in range(shortest, shortest + more + 1)
            for end in range(length, len(seen))
            if seen[end - length : end] == seen[-length:]
        ]
        _, end = max(found, default=(0, len(seen)))
        assert looked_up(proposer, request) == (seen[end:] * 3)[:3]


def test_prompt_lookup_stays_within_what_a_request_claims():
    prompt, proposer = list(range(100_000, 100_000 + 2**15)), ngram()
    tracemalloc.start()
    try:
        proposer.propose([Request(list(prompt), 2**16, None, None) for _ in range(4)])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    alone, with_four_more = (costs.prompt(prompt, SamplingParams(n=n)) for n in (1, 5))
    assert held < with_four_more - alone


def test_a_match_counts_by_its_record_against_the_drafter():
    chooser, guesses, match = (
        Chooser(Calibration(), MatchRecord()),
        Guesses(0),
        Match(16, [1, 2, 3]),
    )

    def first_choice():
        return [draft.token for draft in chooser.best(guesses, 1, 3, match).drafts]

    assert first_choice() == [1], "it stands in for a drafter that has not guessed yet"
    assert not chooser.best(guesses, 1, 3, Match(4, [1, 2, 3])).drafts, "a short one does not"
    guesses.add([], [Draft(9, confidence=0.7)], [])
    assert first_choice() == [9]
    for _ in range(30):
        chooser.judge(guesses, match, [1])
    assert first_choice() == [1]


class WithoutMatches(Auto):
    matches = False


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    """A target that says the same twenty tokens over and over."""
    model = make_model(num_hidden_layers=1)
    layer = model.model.layers[0]
    layer.self_attn.o_proj.weight.data.zero_()
    layer.mlp.down_proj.weight.data.zero_()
    model.model.norm.weight.data.fill_(1)
    model.lm_head.weight.data.zero_()
    model.lm_head.weight.data[10:30] = model.model.embed_tokens.weight.data[10:30].roll(1, 0)
    return save_model(tmp_path_factory.mktemp("looping"), model, tokenizer=False)


@pytest.mark.parametrize("where", ["remote", "local"])
def test_repeated_text_is_copied_though_the_drafter_cannot_guess_it(looping, models, where):  # noqa: F811
    prompt, seconds = [*range(10, 30), *range(10, 28)], []
    for policy in (WithoutMatches(), Auto()):
        world = World(looping, step_s=STEPPED, speculative={"policy": policy})
        if where == "remote":
            world.add_drafter(models[2])
        else:
            world.draft_in_process(models[2], policy=policy)
        started = world.now
        [result] = generate(world.engine, [prompt], greedy(80))
        assert result.outputs[0].token_ids == reference_greedy(looping, prompt, 80)
        seconds.append(world.now - started)
    assert seconds[0] > 2.5 * seconds[1]


def test_made_up_text_is_not_copied(target):
    """Seven drafts that are each right half of the time give under two tokens a round."""
    system = System(curve({1: 0.1}), curve({1: 0.001}), acceptance=0.5)
    assert simulate(system, Auto, 7, 1, rounds=100).accepted_length < 2.4
    drafter = {"model": target, "synthetic_acceptance": 0.5, "simulated_pass_ms": "1:0.01"}
    with LLM(target, drafter, simulated_pass_ms="1:1") as llm:
        llm.generate([5] * 40, greedy(50), use_tqdm=False)
        assert not llm.engine.proposer.meter.matches._ratios


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The drafter has a quarter of the target's layers."""
    shapes = [{"num_hidden_layers": layers, "tokenizer": False} for layers in (4, 1)]
    return [save_model(tmp_path_factory.mktemp("m"), **shape) for shape in shapes]


@pytest.mark.parametrize(
    ("policy", "prompt", "params", "reads"),
    [
        ("auto", 600, greedy(20), False),
        (
            "auto",
            900,
            greedy(100, ignore_eos=False, stop_token_ids=range(9, VOCAB), min_tokens=20),
            False,
        ),
        ("auto", 900, greedy(100), True),
        ("auto", 20, greedy(20), True),
        ("ordinary", 600, greedy(20), True),
    ],
)
def test_in_process_a_prompt_is_read_only_if_the_answer_repays_it(
    pair, policy, prompt, params, reads
):
    world = World(pair[0], step_s=lambda tokens: 0.1 + 0.01 * tokens)
    world.draft_in_process(pair[1], policy=policy)
    world.engine.add_request("0", *random_prompts([prompt]), params)
    for _ in range(20):
        world.engine.step()
    assert bool(world.proposer.drafter.counts["guesses"]) == reads
