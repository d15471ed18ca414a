"""Policies and proposers by the name `module:Class`."""

import sys

import pytest

from minispec import LLM, ConfigError
from tests.support.engines import EXACT, greedy

IDEAS = """
from minispec import Draft, Proposer

class Repeat(Proposer):
    def __init__(self, config):
        self.count = config.num_speculative_tokens

    def propose(self, requests):
        for request in requests:
            request.proposal = [Draft(request.tokens[-1])] * self.count

class Broken(Proposer):
    def __init__(self):
        raise OSError("no such\\ntable")

class Policy:
    def plan(self, measured): ...

value = 3
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_ideas.py").write_text(IDEAS)
    (tmp_path / "my_typo.py").write_text("import nowhere_to_be_found")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_ideas", raising=False)


def test_a_proposer_in_the_working_directory_gets_its_settings(target):
    config = {"method": "my_ideas:Repeat", "num_speculative_tokens": 4}
    with LLM(target, config, **EXACT) as llm:
        [result] = llm.generate([5, 6], greedy(11, logit_bias={7: 100}), use_tqdm=False)
    assert (result.speculation.rounds, result.speculation.accepted) == (2, 8)


@pytest.mark.parametrize(
    ("key", "name", "cause"),
    [
        ("method", "my_idea:Repeat", "No module named 'my_idea'$"),
        ("method", "my_ideas:Repet", "no attribute 'Repet'$"),
        ("method", "my_typo:Repeat", r"No module named 'nowhere_to_be_found' .*my_typo.py:1\)$"),
        ("method", "my_ideas.py:Repeat", "names a file"),
        ("method", "my_ideas:Broken", r"OSError: no such table \(in __init__, .*my_ideas.py:14\)$"),
        ("method", "my_ideas:value", "is no class"),
        ("method", "my_ideas:Policy", "a policy goes in --spec-policy"),
        ("policy", "minispec:Proposer", "a proposer goes in --spec-method"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(key, name, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM("no/such-model", {key: name})
