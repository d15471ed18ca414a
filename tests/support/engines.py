"""Shorthand for driving engines."""

import random

from minispec import Draft, SamplingParams
from minispec.config import EngineConfig
from minispec.engine.batch import Batch
from minispec.engine.core import Engine
from minispec.engine.proposer import Proposer
from tests.support.models import VOCAB

EXACT = {"dtype": "float32", "device": "cpu", "threads": 1, "num_kv_blocks": 256, "block_size": 4}


def make_engine(model, proposer=None, clock=None, **options):
    config = EngineConfig(model, **{**EXACT, **options})
    engine = Engine(config, clock) if clock else Engine(config)
    if proposer:
        engine.use(proposer)
    return engine


def greedy(max_tokens=24, **options):
    return SamplingParams(
        max_tokens=max_tokens, **{"temperature": 0, "ignore_eos": True, **options}
    )


def random_prompts(lengths, seed=0, vocab=VOCAB):
    rng = random.Random(seed)
    return [[rng.randrange(3, vocab) for _ in range(length)] for length in lengths]


def generate(engine, prompts, params):
    each = params if isinstance(params, list) else [params] * len(prompts)
    results = [
        engine.add_request(str(index), *pair)
        for index, pair in enumerate(zip(prompts, each, strict=True))
    ]
    while engine.has_unfinished_requests():
        engine.step()
    assert engine.pool.num_free == engine.pool.num_blocks, "an idle engine owns no blocks"
    return results


def token_ids(results):
    return [output.token_ids for result in results for output in result.outputs]


def all_logits(engine, tokens):
    batch = Batch()
    batch.add(tokens, 0, list(range(engine.pool.num_blocks)), len(tokens))
    return engine.runner.forward(batch)


class Oracle(Proposer):
    """Proposes from a known sequence, and spoils the positions in `wrong`."""

    def __init__(self, sequence, count=3, wrong=()):
        self.sequence = [(t + 1) % VOCAB if i in wrong else t for i, t in enumerate(sequence)]
        self.count = count

    def propose(self, requests):
        for request in requests:
            ahead = self.sequence[len(request.tokens) :][: self.count]
            request.proposal = [Draft(token) for token in ahead]


class TreeOracle(Proposer):
    """Hides a part of each known sequence among wrong drafts, in a random tree or a chain."""

    def __init__(self, sequences, seed=0):
        self.sequences = sequences
        self.rng = random.Random(seed)

    def propose(self, requests):
        for request in requests:
            known = len(request.tokens)
            rests = [s[known:] for s in self.sequences if s[:known] == request.tokens]
            right = rests[0][: self.rng.randint(0, 5)] if rests else []
            request.proposal = self.tree(right) if self.rng.random() < 0.8 else [*map(Draft, right)]

    def tree(self, right):
        proposal, tip = [], -1
        for token in [*right, None]:
            for _ in range(self.rng.randint(0, 3)):
                parent = self.rng.randrange(-1, len(proposal))
                proposal.append(Draft(self.rng.randrange(VOCAB), parent=parent))
            if token is not None:
                proposal.append(Draft(token, parent=tip))
                tip = len(proposal) - 1
        return proposal
