"""What a proposer may see, against `transformers`."""

import functools
import runpy
from pathlib import Path

import pytest
import torch

from minispec import LLM, ConfigError, Proposer
from minispec.engine.scheduler import SCORING_TOKENS
from tests.support.engines import (
    EXACT,
    TreeOracle,
    generate,
    greedy,
    make_engine,
    random_prompts,
    token_ids,
)
from tests.support.models import reference, reference_greedy


class Reader(TreeOracle):
    hidden_layers = (2, 0, 1)
    wants_logits = True

    def __init__(self, sequences=()):
        super().__init__(sequences)
        self.rows = []  # with the request's tokens, and the parents of its drafts
        self.passes = []
        self._parents = {}

    def begin(self, requests):
        self._parents = {
            r: r.parents or range(-1, len(r.proposal) - 1) for r in requests if r.proposal
        }

    def observe(self, step):
        self.passes.append(step.states)
        for request, rows in step.states.items():
            self.rows.append((request.tokens, rows, self._parents.get(request)))


@functools.cache
@torch.inference_mode()
def expected(folder, tokens):
    """At the last token: the states entering each layer and leaving the last, and the logits."""
    model, unnormed = reference(folder), []
    hook = model.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0]))
    output = model(torch.tensor([tokens]), output_hidden_states=True)
    hook.remove()
    return torch.stack([*output.hidden_states[:-1], *unnormed])[:, 0, -1], output.logits[0, -1]


def check_rows(folder, reader):
    """Every row, on a tree's rejected paths too. Returns how many followed another's sibling."""
    off_the_trunk = 0
    for tokens, rows, parents in reader.rows:
        paths = [tokens[: rows.positions[0] + 1]]
        for row, token in enumerate(rows.tokens[1:], 1):
            paths.append([*paths[parents[row - 1] + 1 if parents else row - 1], token])
        assert rows.positions == [len(path) - 1 for path in paths]
        for path, hidden, logits in zip(paths, rows.hidden, rows.logits, strict=True):
            states, wanted = expected(folder, tuple(path))
            torch.testing.assert_close(
                hidden, states[list(reader.hidden_layers)], atol=1e-4, rtol=0
            )
            torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)
        assert all(paths[row] == tokens[: len(paths[row])] for row in rows.kept)
        off_the_trunk += list(rows.kept) != list(range(len(rows.kept)))
    return off_the_trunk


@pytest.mark.parametrize("how", ["eager", "tensor parallel"])
def test_a_reader_gets_the_states_and_logits_of_prompts_and_trees(target, how):
    prompts, params = random_prompts([9, 3]), greedy(9, presence_penalty=1e-4)
    sequences = [prompt + reference_greedy(target, prompt, 9) for prompt in prompts]
    reader, ranks = Reader(sequences), 1 if how == "eager" else 2
    options = {**EXACT, "max_num_batched_tokens": 8, "tensor_parallel_size": ranks}
    with LLM(target, speculative_config=reader, **options) as llm:
        results = generate(llm.engine, prompts, params)
    assert [p + t for p, t in zip(prompts, token_ids(results), strict=True)] == sequences
    assert check_rows(target, reader) > 0
    for sequence in sequences:  # each position is kept once, but the last, which has no pass
        own = [rows for tokens, rows, _ in reader.rows if tokens == sequence]
        assert [r.positions[row] for r in own for row in r.kept] == list(range(len(sequence) - 1))
    for states in reader.passes:
        flat = [
            (rows.hidden[row], rows.positions[row]) for rows in states.values() for row in rows.kept
        ]
        assert torch.equal(states.hidden[states.kept.rows], torch.stack([each for each, _ in flat]))
        assert states.kept.positions.tolist() == [position for _, position in flat]


def test_graphs_are_recorded_anew_for_a_reader_and_leave_the_pool_alone(target):
    engine, replays = make_engine(target, attention_backend="triton", max_num_batched_tokens=2), []

    def record(forward):
        if not replays:  # as a recording does; once, since the interpreter is slow
            replays.append(forward())
        return lambda: replays.append(forward())

    [prompt], reader = random_prompts([2]), Reader()
    engine.runner.recorder = lambda: record
    result = engine.add_request("0", prompt, greedy(2))
    engine.step()
    engine.use(reader)
    while engine.has_unfinished_requests():
        engine.step()
    assert token_ids([result]) == [reference_greedy(target, prompt, 2)]
    assert len(replays) == 1 + len(reader.rows) == 2
    check_rows(target, reader)


def test_a_prefix_hit_has_no_rows_and_logits_come_in_bounded_chunks(target):
    [prompt], reader = random_prompts([SCORING_TOKENS + 10]), Reader()
    engine = make_engine(target, reader)
    generate(engine, [prompt], greedy(1, speculative=False))
    generate(engine, [prompt], greedy(1))
    spans = [(rows.positions[0], len(rows.logits)) for _, rows, _ in reader.rows]
    assert spans == [(0, SCORING_TOKENS), (SCORING_TOKENS, 10), (SCORING_TOKENS + 8, 2)]


def test_a_proposer_can_train_on_a_clone_of_its_states(target):
    class Learner(Proposer):
        hidden_layers, layer = (1,), None

        def observe(self, step):
            hidden = step.states.hidden.clone()
            self.layer = self.layer or torch.nn.Linear(hidden.shape[-1], 1)
            self.layer(hidden).sum().backward()

    generate(make_engine(target, learner := Learner()), random_prompts([4]), greedy(3))
    assert learner.layer.weight.grad.abs().sum() > 0


def test_who_does_not_ask_gets_nothing(target):
    class Blind(Proposer):
        def observe(self, step):
            seen.append(step.states)

    seen, engine = [], make_engine(target, Reader())
    engine.use(Blind())
    generate(engine, random_prompts([4]), greedy(2))
    assert seen == [None, None]


@pytest.mark.parametrize("layers", [[3], [-1], [0.5], 1, "12"])
def test_layers_that_the_target_lacks_are_refused(target, layers):
    engine, reader = make_engine(target), Reader()
    reader.hidden_layers = layers
    with pytest.raises(ConfigError, match="hidden_layers of Reader must be .* from 0 to 2"):
        engine.use(reader)
    assert len(token_ids(generate(engine, random_prompts([4]), greedy(2)))[0]) == 2


def test_the_example_tells_places_apart_by_their_states(target):
    """Tokens recur in the first answer, so the last token alone would not find its place again."""
    script = Path(__file__).parents[2] / "examples" / "hidden_states.py"
    engine = make_engine(target, runpy.run_path(str(script))["Lookalikes"](layer=2))
    [prompt] = random_prompts([6])
    first, second = (generate(engine, [prompt], greedy(61))[0] for _ in range(2))
    [answer] = token_ids([first])
    assert [answer] == token_ids([second]) == [reference_greedy(target, prompt, 61)]
    assert len(set(zip(answer, answer[1:], strict=False))) > len(set(answer))
    assert second.speculation.accepted == second.speculation.drafted == 48
