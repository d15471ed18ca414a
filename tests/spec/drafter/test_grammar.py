"""Drafters follow grammars and honour salts, and neither changes the output."""

import itertools
from collections import Counter
from unittest import mock

import msgspec
import pytest
import torch
from scipy import stats

from minispec import SamplingParams
from minispec.config import DrafterConfig
from minispec.engine.text.grammar_trial import TrialProcess
from minispec.engine.work import Work
from minispec.net.messages import Hello, Settings, Update, Updates
from minispec.spec.drafter.drafter import Drafter
from minispec.spec.target import session as session
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.grammars import FORMS, compiled_at_once
from tests.support.models import EOS, VOCAB, reference, save_model
from tests.support.servers import eventually
from tests.support.world import World

PROMPT = [5, 6, 7]
THRESHOLD = 1e-3
METHODS = {
    "ordinary": {"policy": "ordinary"},
    "parallel": {"policy": "parallel"},
    "auto": {"policy": "auto"},
    "tree": {"policy": "ordinary", "tree_nodes": 12},
    "in-process": {"policy": "ordinary"},
}


@pytest.fixture
def at_once():
    with compiled_at_once():
        yield


def speculating(method, target, drafter, **options):
    world = World(target, speculative=METHODS[method], **options)
    if method == "in-process":
        world.draft_in_process(drafter, policy="ordinary", **options)
    else:
        world.add_drafter(drafter, config=DrafterConfig(max_branches=128), **options)
    return world.engine


def batch():
    each = [
        greedy(40, ignore_eos=False, structured_outputs=form, **sampling)
        for form in FORMS
        for sampling in ({}, {"temperature": 1.0, "seed": 3, "min_tokens": 9})
    ]
    return random_prompts(range(3, 3 + len(each))), each


@pytest.fixture(scope="module")
def plain(target):
    with compiled_at_once():
        return token_ids(generate(make_engine(target), *batch()))


@pytest.mark.parametrize("method", METHODS)
def test_tokens_equal_plain_decodings(target, drafter, plain, at_once, method):
    engine = speculating(method, target, drafter)
    assert token_ids(generate(engine, *batch())) == plain
    assert engine.stats.speculation.accepted > sum(map(len, plain)) / 2


def test_a_drafter_that_ignores_the_grammar_is_only_slower(
    target, drafter, plain, at_once, monkeypatch
):
    describe = session.describe
    monkeypatch.setattr(
        session, "describe", lambda r: msgspec.structs.replace(describe(r), grammar="")
    )
    engine = speculating("ordinary", target, drafter)
    assert token_ids(generate(engine, *batch())) == plain
    assert 0 < engine.stats.speculation.accepted < sum(map(len, plain)) / 4


LANGUAGE = ["0", "01", "02-5", "02-6", "1-78", "1-79", "11", "20", "21", "22", "223", "224"]


def fit(engine, target, count):
    """The p-value of the hypothesis that outputs follow the masked model of `transformers`."""
    words = [(*engine.tokenizer.encode(text, False), EOS) for text in LANGUAGE]
    chances = []
    for word in words:
        with torch.inference_mode():
            rows = reference(target)(torch.tensor([[*PROMPT, *word]])).logits[0, len(PROMPT) - 1 :]
        chances.append(1.0)
        for index, token in enumerate(word):
            allowed = sorted({other[index] for other in words if other[:index] == word[:index]})
            chances[-1] *= float((rows[index, allowed] / 4).softmax(0)[allowed.index(token)])
    params = SamplingParams(n=count, temperature=4.0, structured_outputs={"choice": LANGUAGE})
    counts = Counter(map(tuple, token_ids(generate(engine, [PROMPT], params))))
    if counts.keys() - set(words):
        return 0.0
    expected = [params.n * chance / sum(chances) for chance in chances]
    return stats.chisquare([counts[word] for word in words], expected).pvalue


@pytest.mark.parametrize("method", ["ordinary", "tree"])
def test_sampled_outputs_follow_the_masked_distribution(target, drafter, at_once, method):
    engine = speculating(method, target, drafter, num_kv_blocks=2048)
    assert fit(engine, target, 400) > THRESHOLD
    assert engine.stats.speculation.accepted > 300


def test_the_distribution_test_catches_a_mask_of_another_path(
    target, drafter, at_once, monkeypatch
):
    paths = Work.paths
    monkeypatch.setattr(Work, "paths", lambda work: [*paths(work)[:1], *paths(work)[:-1]])
    assert fit(speculating("ordinary", target, drafter), target, 30) < THRESHOLD


def open_session(drafter, number, tokens, ahead=8, **settings):
    settings = Settings(len(PROMPT), **settings)
    drafter.apply(
        "target",
        Updates([Update(number, 1, 0, tokens, ahead, settings)]),
        Hello("", VOCAB, 1024, fans=True),
    )


def test_forced_tokens_are_certain_and_cost_no_step(drafter, at_once):
    drafter = Drafter(make_engine(drafter), DrafterConfig())
    encode = drafter.engine.tokenizer.encode
    source = drafter.engine.grammars.compile({"regex": "ABC[01]DEFGH"}).source
    open_session(drafter, 0, PROMPT, grammar=source)
    assert sum(itertools.takewhile(bool, iter(drafter.step, None))) == 1
    [reply] = drafter.replies()["target"]
    tokens = [guess.token for guess in reply.guesses]
    assert tokens[:3] + tokens[4:] == encode("ABCDEFG", False)
    assert [guess.confidence == 1 for guess in reply.guesses] == [True] * 3 + [False] + [True] * 4

    for round, (keep, text, rest) in enumerate([(3, "ABC1D", "EFG"), (4, "B", "C")], 2):
        update = Update(0, round, keep, encode(text, False), len(rest))
        drafter.apply("target", Updates([update]), Hello("", VOCAB, 1024, fans=True))
        [reply] = drafter.replies()["target"]
        assert [guess.token for guess in reply.guesses] == encode(rest, False)


def test_a_drafter_guesses_freely_when_it_cannot_use_a_grammar(drafter):
    """With the real thread and child process."""
    drafter = Drafter(make_engine(drafter), DrafterConfig())
    good = drafter.engine.grammars.compile({"regex": "ABC"}).source
    for number, source in enumerate(["no JSON", "[]", '{"grammars": [{"regex": 1}]}', good]):
        open_session(drafter, number, PROMPT, ahead=0, grammar=source)
    drafter.compilations.executor.shutdown()
    updates = [Update(number, 2, len(PROMPT), [9], 2) for number in range(4)]  # 9 is forbidden
    drafter.apply("target", Updates(updates), Hello("", VOCAB, 1024, fans=True))
    while drafter.step():
        pass
    assert [len(reply.guesses) for reply in drafter.replies()["target"]] == [2] * 4
    assert drafter.counts["unusable_grammars"] == 3
    drafter.engine.close()


def test_a_drafter_tries_a_grammar_again_if_its_trial_was_lost(drafter):
    drafter = Drafter(make_engine(drafter), DrafterConfig())
    source = '{"grammars": [{"lark_grammar": "start: /ABC/"}]}'
    with mock.patch.object(TrialProcess, "run", side_effect=[ChildProcessError(), source]):
        lost = drafter.compilations.start(source, "")  # and a session still holds it
        eventually(lambda: lost.lost)
        again = drafter.compilations.start(source, "")
        assert eventually(lambda: again.grammar).source == source and lost.grammar is None
    drafter.engine.close()


def test_a_drafter_with_a_smaller_vocabulary(tmp_path, target, plain, at_once):
    engine = speculating("ordinary", target, save_model(tmp_path, vocab_size=VOCAB - 3))
    assert token_ids(generate(engine, *batch())) == plain


def salted(salt):
    return [{"prompt_token_ids": random_prompts([21])[0], "cache_salt": salt}]


def test_salts_keep_the_drafters_prefixes_apart(target, drafter):
    world = World(target)
    sessions, hits = world.add_drafter(drafter).drafter.sessions, []
    for index, salt in enumerate(["secret", "other", None, "secret"]):
        world.engine.add_request(str(index), *salted(salt), greedy(12))
        for _ in range(2):
            world.engine.step()
        [session] = sessions.values()
        assert "secret" not in session.table.salt
        hits.append(session.cached_tokens)
        world.engine.abort(str(index))
        world.idle(0.3)
    assert hits == [0, 0, 0, 20]


def test_a_drafter_that_ignores_salts_gets_no_salted_request(target, drafter):
    world = World(target)
    node = world.add_drafter(drafter, connect=False)
    hello = node.service.link._hello
    node.service.link._hello = lambda peer: msgspec.structs.replace(hello(peer), salts=False)
    world.idle(0.3)
    generate(world.engine, salted("secret"), greedy(12))
    assert not node.steps
    generate(world.engine, salted(None), greedy(12))
    assert node.steps
