"""What the checker does with a prompt and its parameters."""

from unittest import mock

import pytest

from minispec import RequestError, SamplingParams
from minispec.engine.text.prompts import PromptChecker
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import reference_greedy

[PROMPT] = random_prompts([21])


@pytest.fixture(scope="module")
def engine(target):
    return make_engine(target, max_model_len=64)


def test_a_top_p_of_0_takes_the_likeliest_token(engine, target):
    results = generate(engine, [PROMPT], greedy(8, temperature=5.0, top_p=0))
    assert token_ids(results) == [reference_greedy(target, PROMPT, 8)]


@pytest.mark.parametrize("stop", ["", [""]])
def test_an_empty_stop_string_is_none(engine, stop):
    [result] = generate(engine, [PROMPT], greedy(8, stop=stop))
    assert len(result.outputs[0].token_ids) == 8


def test_parameters_are_checked_once_for_many_prompts(engine):
    params = greedy(logit_bias={5: 1.0})
    shared = engine.checker.check_params(params)
    params.logit_bias[10**9] = 1.0  # too late to matter
    with mock.patch.object(PromptChecker, "check_params", side_effect=AssertionError):
        assert engine.checker.check(PROMPT, shared).params.logit_bias == {5: 1.0}


def test_only_equal_salts_share_a_prefix(engine):
    def cached(salt):
        before = engine.stats.cached_prompt_tokens
        generate(engine, [{"prompt_token_ids": PROMPT[::-1], "cache_salt": salt}], greedy(1))
        return engine.stats.cached_prompt_tokens - before

    salts = ["a", "b", None, "\ud800"]
    assert [cached(salt) for salt in salts * 2] == [0] * 4 + [20] * 4


@pytest.mark.parametrize(("keep", "kept"), [(5, 5), (64, 21), (-1, 14), (None, 21)])
def test_truncation_keeps_the_end(engine, keep, kept):
    prompt = {"prompt_token_ids": PROMPT, "truncate_prompt_tokens": keep}
    assert engine.checker.check(prompt, greedy(50)).tokens == PROMPT[-kept:]


def test_a_text_far_beyond_the_context_can_be_truncated(engine):
    checked = engine.checker.check(
        {"prompt": "x" * 5000 + "end", "truncate_prompt_tokens": 4}, greedy()
    )
    assert (checked.text, len(checked.tokens)) == ("xend", 4)


@pytest.mark.parametrize(
    "bad",
    [
        *({"truncate_prompt_tokens": value} for value in (0, -2, 65, 1.5, True, "3")),
        *({"cache_salt": value} for value in ("", 5, "x" * 1025)),
    ],
    ids=lambda bad: str(bad)[:40],
)
def test_a_bad_key_of_a_prompt_is_named(engine, bad):
    with pytest.raises(RequestError, match=next(iter(bad))):
        engine.checker.check({"prompt": "Hi", **bad}, SamplingParams())
