import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import train_head
from minispec import LLM
from tests.spec.heads.support import open_llm, record_proposals
from tests.support.engines import EXACT, greedy
from tests.support.models import reference_greedy

# On a busy machine a child drafter misses the usual cap, and a tiny model ends before any draft.
RUN_PATIENTLY = """
import runpy, sys
from minispec.spec.policy import meter

assert meter.CAP_FLOOR_S < 30
meter.CAP_FLOOR_S = 30
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(("name", "models"), [("policy", 2), ("proposer", 1)])
def test_an_example_drafts_and_changes_no_text(target, drafter, tokenizer, name, models):
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    command = [sys.executable, "-c", RUN_PATIENTLY, script, *[target, drafter][:models]]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr
    text, _, counts = done.stdout.decode().rpartition("\nSpeculation")
    expected = reference_greedy(target, tokenizer.encode("The planets of the solar system are"), 64)
    assert text[:20] == tokenizer.decode(expected, True)[:20]
    assert int(re.search(r"drafted=(\d+)", counts)[1]) > 0
    assert len(script.read_text().splitlines()) < 40


def test_the_confidence_policy_verifies_only_sure_drafts(target, drafter):
    shares = []
    for policy in ("ordinary", "examples.confidence:Sure"):
        config = {"model": drafter, "policy": policy, "num_speculative_tokens": 8}
        with LLM(target, config, **EXACT) as llm:
            [result] = llm.generate([5, 6, 7], greedy(80), use_tqdm=False)
            steps = llm.engine.proposer.drafter.counts["guesses"]
        assert result.outputs[0].token_ids == reference_greedy(target, [5, 6, 7], 80)
        shares.append((result.speculation.accepted / result.speculation.drafted, steps))
    (fixed_share, fixed_steps), (share, steps) = shares
    assert share > 1.5 * fixed_share and steps < 0.7 * fixed_steps


def test_the_tree_proposer_offers_each_way_that_the_text_has_gone(target, tmp_path):
    config = {"method": "examples.tree:Followers", "trace": tmp_path / "trace"}
    first, *rest = expected = reference_greedy(target, [3, 4, 5], 8)
    with LLM(target, config, **EXACT) as llm:
        # Twice the text went another way than it will now, and once this way.
        for way in ([99, 98], [99, 98], rest):
            llm.generate([5, first, *way], greedy(3), use_tqdm=False)
        [result] = llm.generate([3, 4, 5], greedy(8), use_tqdm=False)
        tree = llm.engine.proposer.best_tree((5, first))
    assert result.outputs[0].token_ids == expected and result.speculation.rounds <= 2
    assert [draft.token for draft in tree if draft.parent == -1] == [99, rest[0]]
    lines = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    assert {line["mode"] for line in lines} == {"Followers"}
    assert max(line["accepted"][0] for line in lines) >= 3


def test_the_engine_drafts_what_the_trainers_head_predicts(target, tmp_path, capsys):
    questions, folder = tmp_path / "questions.jsonl", tmp_path / "head"
    questions.write_text('{"question": "Why?"}\n' * 2)
    flags = ["--held-out=1", "--max-tokens=16", "--samples=0", "--epochs=150"]
    head, [(first, states, _, _)] = train_head.main([target, str(questions), str(folder), *flags])
    assert float(re.search(r"(\S+) tokens a pass", capsys.readouterr().out)[1]) > 2

    with open_llm(target, str(folder), {"num_speculative_tokens": 3}) as llm:
        proposals = record_proposals(llm.engine)
        [result] = llm.chat([{"role": "user", "content": "Why?"}], greedy(16), use_tqdm=False)
    predicted = torch.stack(list(head(states, first)), 1).softmax(2).max(2)
    [rounds], answer, row = proposals.values(), result.outputs[0].token_ids, 0
    for drafts in rounds[:3]:  # the trainer is given the true tokens, so up to the first wrong one
        right = [
            draft.token == token for draft, token in zip(drafts, answer[row + 1 :], strict=False)
        ]
        accepted = [*right, False].index(False)
        for depth, draft in enumerate(drafts[: accepted + 1]):
            assert draft.token == predicted.indices[row, depth]
            assert draft.confidence == pytest.approx(predicted.values[row, depth].item(), abs=2e-3)
        row += accepted + 1
    assert row > 6


def test_the_trainer_collects_sampled_answers_beside_the_greedy_one(target, monkeypatch):
    monkeypatch.setattr(train_head, "LLM", functools.partial(train_head.LLM, seed=0))
    chats = [[{"role": "user", "content": "Why?"}]]
    answers = train_head.collect(target, chats, greedy(16), taps=[1], samples=2)
    assert len(answers) == 3
    first, states, _, _ = answers[0]
    for _, sampled, _, _ in answers[1:]:
        torch.testing.assert_close(sampled[: first + 1], states[: first + 1])
        assert not torch.equal(sampled[:, 0], states[:, 0])  # the tokens' embeddings
