"""Structured output fits its form, and is the same whatever is proposed."""

import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import jsonschema
import psutil
import pytest
import torch
from tokenizers import Tokenizer

from minispec import RequestError, SamplingParams
from minispec.api.errors import UnavailableError
from minispec.api.grammar_effort import Effort, MoreEffortError, Terms
from minispec.engine.proposer import Proposer
from minispec.engine.sampling import constraint, masks
from minispec.engine.sampling.masks import apply_masks
from minispec.engine.text import grammar_trial
from minispec.engine.text.grammar_trial import GrammarError
from tests.engine.sampling.test_batching import READS, Operations
from tests.support.engines import TreeOracle, generate, make_engine, random_prompts
from tests.support.grammars import FORMS, SCHEMA, compiled_at_once
from tests.support.models import EOS, TURN, VOCAB, reference, reference_logits, save_model
from tests.support.servers import PATIENCE_S, eventually, has_ended

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def shared_engine(target):
    engine = make_engine(target, num_kv_blocks=1024)
    yield engine
    engine.close()


@pytest.fixture
def engine(shared_engine):
    shared_engine.use(Proposer())
    return shared_engine


def fitting(form, **options):
    return SamplingParams(**{"max_tokens": 80, "seed": 0, **options}, structured_outputs=form)


def answers(engine, form, **options):
    return generate(engine, [PROMPT], fitting(form, **options))[0].outputs


def token(engine, text):
    [only] = engine.tokenizer.encode(text, add_special_tokens=False)
    return only


def test_greedy_tokens_equal_those_of_transformers_under_the_same_rule(engine, target):
    """Digits and capitals have one spelling each, so the allowed tokens are easy to list."""
    digits, capitals = ([token(engine, c) for c in text] for text in ("0123456789", "ABCDEF"))

    def allowed(_, tokens):
        count = len(tokens) - len(PROMPT)
        return [EOS] if count == 12 else digits if count % 3 else capitals

    expected = reference(target).generate(
        torch.tensor([PROMPT]),
        max_new_tokens=20,
        do_sample=False,
        repetition_penalty=1.5,
        prefix_allowed_tokens_fn=allowed,
    )
    [output] = answers(engine, {"regex": r"([A-F]\d\d){4}"}, temperature=0, repetition_penalty=1.5)
    assert output.token_ids == expected[0, len(PROMPT) :].tolist()
    assert output.finish_reason == "stop"


@pytest.mark.parametrize("spacing", [{}, {"disable_any_whitespace": True}])
def test_answers_fit_their_schema(engine, spacing):
    outputs = answers(engine, {"json": json.dumps(SCHEMA), **spacing}, n=8, max_tokens=300)
    for output in outputs:
        jsonschema.validate(json.loads(output.text), SCHEMA)
    usual = [o.text == json.dumps(json.loads(o.text), ensure_ascii=False) for o in outputs]
    assert all(usual) == bool(spacing)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}/é+"}, "[0-9]{3}/é+"),
        ({"regex": ""}, ""),
        ({"choice": ["", "😀", '\x7f"\\\n']}, '|😀|\x7f"\\\\\n'),
        ({"choice": ["a <turn> is text"]}, "a <turn> is text"),
        ({"grammar": '\ufeffroot ::= "a" bit{2}\r\nbit ::= [01]\r\n'}, "a[01]{2}"),
        ({"grammar": 'start: word "!"\nword[max_tokens=2]: /[a-z]+/'}, "[a-z]+!"),
        ({"json": {"const": [1]}, "whitespace_pattern": "\t"}, r"\[\t?1\t?\]"),
        (
            {"json": {"type": "object", "properties": {}}, "disable_additional_properties": True},
            r"\{\s*\}",
        ),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_each_form(engine, form, pattern):
    for output in answers(engine, form, n=4, temperature=3.0):
        assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"


def test_a_model_that_loves_whitespace_still_ends(engine):
    bias = {token(engine, " "): 100, token(engine, "\n"): 90, token(engine, "}"): 60}
    [output] = answers(engine, {"json_object": True}, logit_bias=bias)
    assert (json.loads(output.text), output.finish_reason) == ({}, "stop")


def test_a_grammar_can_name_a_special_token(engine):
    [output] = answers(engine, {"grammar": 'start: "a" <turn> "b"'})
    assert output.token_ids == [token(engine, "a"), TURN, token(engine, "b"), EOS]


def test_the_end_of_the_output(engine):
    eager, one = {EOS: 100}, token(engine, "1")

    def tokens(regex, **options):
        return answers(engine, {"regex": regex}, **options)[0].token_ids

    assert tokens("1+", logit_bias=eager) == [one, EOS]
    assert tokens("1+", logit_bias=eager, min_tokens=3) == [one] * 3 + [EOS]
    assert tokens("1{1,2}", logit_bias=eager, min_tokens=5) == [one, one, EOS]
    assert tokens("1", ignore_eos=True, max_tokens=4) == [one, EOS, EOS, EOS]
    assert tokens("11", stop_token_ids=[TURN], logit_bias={TURN: 100}) == [one, one, TURN]
    [cut] = answers(engine, {"regex": "123"}, stop="2")
    assert (cut.text, cut.finish_reason) == ("1", "stop")


def test_logprobs_are_the_models_own(engine, target):
    [output] = answers(engine, {"regex": "1"}, logprobs=0)
    one = token(engine, "1")
    expected = reference_logits(target, PROMPT)[-1].log_softmax(-1)[one]
    assert output.logprobs[0][one].logprob == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.parametrize("added", [[], ["<think>", "</think>"]])
def test_the_form_starts_after_the_thought(tmp_path, added):
    folder = save_model(tmp_path, vocab_size=VOCAB + 3)
    backend = Tokenizer.from_file(f"{folder}/tokenizer.json")
    backend.add_tokens([*added, "<tool_call>"])
    backend.save(f"{folder}/tokenizer.json")
    engine = make_engine(folder)

    def fits(thought, text):
        with compiled_at_once():
            grammar = engine.grammars.compile({"choice": ["yes"], "thought": thought})
        path = [*engine.tokenizer.encode(text, add_special_tokens=False), EOS]
        return constraint.Constraint(grammar, [EOS], 0).states([path]) != [None]

    assert fits("open", "no < 漢\n</think>\n\nyes") and fits("open", "<think></think>yes")
    assert fits("optional", "<think>\nno</think>\n\nyes") and fits("optional", "yes")
    assert not any(fits("open", text) for text in ("yes", "</think>no", "</think>x</think>yes"))
    assert not fits("optional", "no</think>yes")
    # Added tokens may stand in a thought, as they may without a form. An end token may not.
    assert fits("open", "<tool_call>a<turn><tool_call> b</think>yes")
    assert fits("optional", "<think>a<tool_call></think>yes")
    assert not any(fits("open", text) for text in ("a</s></think>yes", "</think><tool_call>yes"))
    assert not fits("open", "a</think>b<tool_call></think>yes")


@pytest.mark.parametrize("vocab_size", [VOCAB + 37, VOCAB - 3])
def test_a_vocabulary_of_another_size_than_the_tokenizers(tmp_path, vocab_size):
    with compiled_at_once():
        engine = make_engine(save_model(tmp_path, vocab_size=vocab_size))
        bias = dict.fromkeys(range(VOCAB, vocab_size), 100)
        outputs = answers(engine, {"regex": "(?s:.){6}"}, logit_bias=bias, n=4)
        [spelled] = answers(engine, {"choice": ["winter and"]})  # with tokens that it may lack
    assert [len(output.text) for output in outputs] == [6] * 4
    assert max(max(output.token_ids) for output in outputs) < VOCAB
    assert spelled.text == "winter and"


def mixed_batch():
    each = [
        fitting(form, max_tokens=40, **sampling)
        for form in [*FORMS, None]
        for sampling in ({"temperature": 0}, {"top_p": 0.9, "min_tokens": 9, "presence_penalty": 1})
    ]
    return random_prompts(range(3, 3 + len(each))), each


@pytest.fixture(scope="module")
def plain(shared_engine):
    shared_engine.use(Proposer())
    results = generate(shared_engine, *mixed_batch())
    return [result.prompt_token_ids + result.outputs[0].token_ids for result in results]


@pytest.mark.parametrize("blocks", [256, 30])
def test_trees_with_forbidden_drafts_change_nothing(target, plain, blocks):
    with compiled_at_once():
        engine = make_engine(target, TreeOracle(plain), num_kv_blocks=blocks)
        results = generate(engine, *mixed_batch())
    assert [r.prompt_token_ids + r.outputs[0].token_ids for r in results] == plain
    assert engine.stats.speculation.accepted > 100
    assert (engine.scheduler.preemptions > 0) == (blocks == 30)


def test_drafts_whose_masks_fail_or_cost_too_much_change_nothing(plain, engine, monkeypatch):
    walk, compute = constraint.Constraint._walk, constraint.Constraint._state

    def failing_walk(self, path, deadline_s):
        def fail_now_and_then(matcher, written, tokens):
            if written % 3 == 0:
                raise GrammarError("too complex")
            return compute(self, matcher, written, tokens)

        with monkeypatch.context() as patch:
            patch.setattr(self, "_state", fail_now_and_then)
            return walk(self, path, deadline_s if len(path) < 2 else -1)

    monkeypatch.setattr(constraint.Constraint, "_walk", failing_walk)
    engine.use(TreeOracle(plain))
    results = generate(engine, *mixed_batch())
    assert [r.prompt_token_ids + r.outputs[0].token_ids for r in results] == plain


def test_masks_take_no_more_operations_for_more_requests(engine):
    def operations(count):
        engine.add_request("free", PROMPT, fitting(None))
        engine.add_request("bound", PROMPT, fitting({"regex": r"\d{9}"}, n=count))
        work = engine.scheduler.schedule()
        logits = torch.zeros(len(work), VOCAB)
        with Operations() as seen:
            apply_masks(logits, work)
        assert logits.isfinite().sum(1).tolist() == [VOCAB] + [10] * count
        for name in ("free", "bound"):
            engine.abort(name)
        return seen.counts

    assert operations(2) == operations(30) and not READS & operations(2).keys()


def test_a_grammar_that_fails_midway_fails_only_its_request(engine):
    endless = {"grammar": 'start: "1" | /[xy]/ again\nagain: "a" again'}
    each = [fitting(endless, logit_bias={token(engine, c): 100}) for c in "x1x1"]
    outputs = [result.outputs[0] for result in generate(engine, [PROMPT] * 4, each)]
    assert [(o.text[0], o.finish_reason) for o in outputs] == [("x", "error"), ("1", "stop")] * 2
    assert "grammar cannot be followed" in outputs[0].error and "Too many" in outputs[0].error


def test_slow_masks_fail_their_request(engine, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(constraint.time, "thread_time", lambda: next(ticks) * 0.02)
    [output] = answers(engine, {"regex": r"\d{70}"})
    assert "masks take over 10 ms a token" in output.error and 5 < len(output.token_ids) < 30


@pytest.mark.parametrize("drafts", [False, True])
def test_outputs_whose_masks_do_not_fit_into_a_step_wait_and_lose_nothing(
    plain, engine, monkeypatch, drafts
):
    monkeypatch.setattr(masks, "STEP_S", -1)  # so one output has its turn
    if drafts:
        engine.use(TreeOracle(plain))
    prompts, params = mixed_batch()
    results = [
        engine.add_request(str(i), prompt, replace(own, logprobs=0))
        for i, (prompt, own) in enumerate(zip(prompts, params, strict=True))
    ]
    bound = {r.request_id for r, own in zip(results, params, strict=True) if own.structured_outputs}
    while engine.has_unfinished_requests():
        assert len(bound & {result.request_id for result in engine.step()}) <= 1
    assert [r.prompt_token_ids + r.outputs[0].token_ids for r in results] == plain
    assert all(len(r.outputs[0].logprobs) == len(r.outputs[0].token_ids) for r in results)
    assert len(bound) > 2 and engine.pool.usage == 0


def test_each_row_gets_its_own_mask_whichever_grammar_is_cheapest(engine):
    for name in "123":
        engine.add_request(name, PROMPT, fitting({"regex": f"{name}+"}))
    work = engine.scheduler.schedule()
    for item, seconds in zip(work, (3, 1, 2), strict=True):
        item.request.sampler.constraint.grammar.turn_s = seconds
    logits = torch.zeros(3, VOCAB)
    apply_masks(logits, work)
    assert engine.tokenizer.decode(logits.argmax(1).tolist(), True) == "123"
    for name in "123":
        engine.abort(name)


CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(10**4)) + 'r10000: "b"'
ENDLESS_RULE = "start: /((a{1000}){1000}){1000}/"
LOOP = {}
LOOP["items"] = LOOP


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("json", "must be a dict"),
        ({}, "exactly one of"),
        ({"json_object": False}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"regexp": "a"}, "did you mean 'regex'"),
        ({"choice": "ab"}, "list of at least one"),
        ({"choice": [1]}, "list of str"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"const": {1}}}, "not JSON"),
        ({"json": LOOP}, "Circular"),
        ({"json": "[" * 10**5}, "nests too deeply"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "string", "minLength": 3, "maxLength": 2}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "\ud800"}, "valid Unicode"),
        ({"regex": r"[^\s\S]"}, "no token can continue"),
        ({"regex": "a" * 2**20}, "limit of 524288 bytes"),
        ({"regex": "a{40000}"}, "32768 bytes of fixed text"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"grammar": "start: <unknown>"}, "unknown"),
        ({"grammar": CHAIN}, "nests too deeply"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_form_is_refused_with_the_cause(engine, form, cause):
    with pytest.raises(RequestError, match=f"structured_outputs.*{cause}"):
        engine.add_request("bad", PROMPT, fitting(form))
    assert not engine.has_unfinished_requests()


def trial_of(engine, effort=Effort.FULL_TRIAL):
    engine.grammars.prepare()
    return engine.grammars._trials[effort]


@pytest.mark.parametrize("cause", ["over 0.01 s", "over 10 MiB"])
def test_a_grammar_over_a_limit_is_refused_and_the_next_is_not(engine, cause):
    form = {"json": {"title": cause, "properties": {f"p{i}": {} for i in range(30_000)}}}
    lower = mock.patch.object(grammar_trial, "MAX_COMPILE_MIB", 10)
    if cause.endswith(" s"):
        lower = mock.patch.object(trial_of(engine), "limit_s", 0.01)
    with lower, pytest.raises(RequestError, match=cause):
        engine.grammars.compile(form)
    with pytest.raises(RequestError, match=cause):  # remembered, since the limit is back
        engine.grammars.compile(form)
    assert answers(engine, {"choice": ["next"]})[0].text == "next"


def test_a_grammar_that_outlasts_its_short_trial_gets_a_full_one(engine, monkeypatch):
    monkeypatch.setattr(trial_of(engine, Effort.SHORT_TRIAL), "limit_s", 1e-6)
    monkeypatch.setattr("minispec.engine.text.grammar.QUICK_S", -1)

    def efforts(salt):
        tried = [Effort.KNOWN]
        while True:
            try:
                choice = {"choice": [f"word {i}" for i in range(10_000)]}
                engine.grammars.compile(choice, Terms(salt, tried[-1]))
                return tried[1:]
            except MoreEffortError as error:
                tried.append(error.effort)

    assert efforts("a") == efforts("b") == [Effort.SHORT_TRIAL, Effort.FULL_TRIAL]
    assert efforts("a") == [Effort.KNOWN_SLOW]


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM], ids=str)
@pytest.mark.parametrize("victim", ["child", "fork"])
def test_a_trial_that_is_frozen_or_killed_is_run_again(engine, monkeypatch, victim, fault):
    """The grammar would take the whole limit, so the signal finds its trial under way."""
    engine.grammars.compile({"choice": [f"{victim} {fault}"]})
    trial, deadlines = trial_of(engine), []
    child = psutil.Process(trial._child.pid)
    monkeypatch.setattr(trial, "limit_s", 600)
    monkeypatch.setattr(grammar_trial, "MAX_COMPILE_MIB", 2000)
    monkeypatch.setattr(grammar_trial, "Timer", lambda *a: deadlines.append(a) or mock.Mock())
    ask, questions = grammar_trial._ask, iter([{"grammars": [{"lark_grammar": ENDLESS_RULE}]}])

    def slow_at_first(process, question, deadline_s):
        if slow := next(questions, None):
            question = [json.dumps(slow), *question[1:]]
        return ask(process, question, deadline_s)

    monkeypatch.setattr(grammar_trial, "_ask", slow_at_first)
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(engine.grammars.compile, {"choice": [f"valid {victim} {fault}"]})
        [fork] = eventually(child.children)
        (child if victim == "child" else fork).send_signal(fault)
        if fault == signal.SIGSTOP:
            _, expire, arguments = deadlines[0]
            expire(*arguments)
        assert "valid" in compiled.result(PATIENCE_S).source
    eventually(lambda: has_ended(fork.pid))


def test_only_a_grammars_own_fault_is_remembered(engine, monkeypatch):
    form = {"choice": ["blameless"]}
    engine.grammars.close()
    with monkeypatch.context() as patch:
        patch.setattr(grammar_trial, "START_S", 0)  # so the real deadline ends each child
        with pytest.raises(UnavailableError, match="tries grammars.*try again"):
            engine.grammars.compile(form)
    assert answers(engine, form)[0].text == "blameless"


def test_threads_get_their_own_grammars(engine):
    sources = {}

    def compile_one(word):
        sources[word] = engine.grammars.compile({"choice": [word]}).source

    threads = [threading.Thread(target=compile_one, args=[f"word{i}"]) for i in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(sources) == 8 and all(word in source for word, source in sources.items())


def test_a_model_without_a_tokenizer_says_so(tmp_path):
    engine = make_engine(save_model(tmp_path, tokenizer=False))
    with pytest.raises(RequestError, match="needs a tokenizer"):
        answers(engine, {"json_object": True})
