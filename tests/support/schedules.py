"""Seeded fault schedules for the simulation.

python -m tests.support.schedules FIRST_SEED COUNT
"""

import functools
import logging
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from minispec.config import DrafterConfig
from minispec.engine.device import hardware
from minispec.engine.runner.runner import Runner
from minispec.engine.text.tokenizer import Tokenizer
from minispec.spec.policy.builtin import POLICIES
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.grammars import FORMS, compiled_at_once
from tests.support.models import save_model
from tests.support.world import Network, World

IDLE_S = 8.0
MAX_STEPS = 2000


class AsynchronousRunner(Runner):
    asynchronous = True


class Schedules:
    def __init__(self, folder):
        shape = {"num_hidden_layers": 1}
        self.target = save_model(folder / "target", **shape)
        self.drafter = save_model(folder / "drafter", noise=0.08, **shape)
        stem, *tails = random_prompts([9, 1, 2, 3, 5, 8, 13, 21, 30])
        self.cases = [
            (stem + tail, greedy(6 + 3 * index, **sampling))
            for index, tail in enumerate(tails)
            for sampling in (
                {},
                {"temperature": 1.0, "seed": index, "top_p": 0.9},
                {"repetition_penalty": 1.3, "min_tokens": 4, "stop_token_ids": range(20, 30)},
                {"temperature": 1.0, "top_k": 1},  # greedy, by way of rejection sampling
            )
        ]
        self.cases += [
            (stem + tail, greedy(30, ignore_eos=False, structured_outputs=form, **sampling))
            for form, tail in zip(FORMS, tails, strict=False)
            for sampling in ({}, {"temperature": 1.0, "seed": 1, "min_tokens": 8})
        ]
        with compiled_at_once():
            self.expected = self._expect()

    def _expect(self):
        return {
            model: token_ids(
                generate(make_engine(model), *map(list, zip(*self.cases, strict=True)))
            )
            for model in (self.target, self.drafter)
        }

    def run(self, seed):
        """Returns counts of what happened."""
        try:
            with compiled_at_once():
                return self._run(seed)
        except BaseException as error:
            error.add_note(f"failing seed: {seed}")
            raise

    def _run(self, seed):
        rng, seen = random.Random(seed), Counter()
        speculative = {
            "policy": rng.choice([*POLICIES, "auto", "auto"]),
            "num_speculative_tokens": rng.randint(1, 5),
            "breaker_cooldown": 0.5,
            "tree_nodes": rng.choice([None, None, 4, 12, 40]),
        }
        memory = {"num_kv_blocks": rng.choice([18, 30, 256])}
        memory["max_num_batched_tokens"] = rng.choice([8, 512])
        world = World(self.target, seed, speculative=speculative, **memory)

        def add_drafter(connect=False):
            in_flight = seed % 4 == 3  # as on a GPU
            node = world.add_drafter(
                self.drafter,
                rng.choice([0.002, 0.01, 0.06]),
                DrafterConfig(
                    fairness_interval=rng.choice([1, 10]),
                    session_idle_s=IDLE_S,
                    max_branches=rng.choice([0, 8, 8, 256]),
                ),
                connect,
                num_kv_blocks=rng.choice([10, 24, 256]),
                max_model_len=rng.choice([30, 1024]),
                max_num_seqs=rng.choice([2, 256]),
            )
            if in_flight:
                node.engine.runner.__class__ = AsynchronousRunner

        def submit(engine, case):
            name = str(next(world.order))
            requests.append((engine, case, engine.add_request(name, *self.cases[case])))

        for _ in range(rng.randint(1, 2)):
            add_drafter(connect=True)
        rates = [rng.choice([0, 0, 0.03, 0.2]) for _ in range(4)]
        world.network = Network(rng.choice([0.0005, 0.03]), rng.choice([0, 0.02, 0.4]), *rates)
        requests, aborted, arrivals = [], set(), rng.randint(2, 6)
        for step in range(MAX_STEPS + 1):
            assert step < MAX_STEPS, "a request never ends"
            if arrivals and (rng.random() < 0.4 or not world.engine.has_unfinished_requests()):
                submit(world.engine, rng.randrange(len(self.cases)))
                arrivals -= 1
            if not world.engine.has_unfinished_requests():
                break
            world.engine.step()
            node, event = rng.choice(world.nodes or [None]), rng.randrange(120)
            if event == 0 and node:
                world.kill(node)
            elif event in (1, 2) and len(world.nodes) < 3:
                if node and event == 1:
                    world.kill(node)
                add_drafter()
            elif event == 3 and node:
                node.frozen_until = world.now + rng.choice([0.3, 2, 7])
            elif event == 4:
                world.advance(rng.choice([1, 7]))  # the target is frozen
            elif event == 5:
                seen["target restarts"] += 1
                old, open_cases = (
                    world.engine,
                    [c for e, c, r in requests if e is world.engine and not r.finished],
                )
                world.start_target()
                requests = [each for each in requests if each[0] is not old or each[2].finished]
                for case in open_cases:
                    submit(world.engine, case)
            elif event in (6, 7):
                engine, _, result = rng.choice(requests)
                aborted.add(result.request_id)
                engine.abort(result.request_id)
            elif event < 16 and node:
                submit(node.engine, rng.randrange(12))

        world.network = Network()
        for _ in range(int(2 * IDLE_S)):
            world.idle(1)
            if not any(node.drafter.sessions or node.service.busy for node in world.nodes):
                break
        alive = {node.engine for node in world.nodes}
        for engine, case, result in requests:
            [output], expected = result.outputs, self.expected[engine.config.model][case]
            cut = result.request_id in aborted or (
                engine.config.model == self.drafter and engine not in alive
            )
            assert output.token_ids == expected[: len(output.token_ids) if cut else None]
            assert result.finished or cut
            seen["requests checked"] += 1
            seen["grammars checked"] += bool(self.cases[case][1].structured_outputs)
        assert world.engine.pool.usage == 0 and not world.proposer.sessions
        for node in world.nodes:
            assert node.engine.pool.usage == 0 and not node.drafter.sessions
            seen["branch guesses"] += node.drafter.counts["branch_guesses"]
            seen["drafter preemptions"] += node.drafter.scheduler.preemptions
        seen["preemptions"] += world.engine.scheduler.preemptions
        seen["side paths accepted"] += world.side_paths_accepted
        seen["accepted"] += world.engine.stats.speculation.accepted
        return seen + world.proposer.counts + world.proposer.link.counts


def _first_for_each_model(known, load, config, files):
    if config.model not in known:
        known[config.model] = load(config, files)
    return known[config.model]


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    logging.disable()
    hardware.use_huge_pages = hardware.return_freed_memory = lambda: None  # a fifth of the time
    Tokenizer.of = functools.partial(_first_for_each_model, {}, Tokenizer.of)
    with tempfile.TemporaryDirectory() as name:
        schedules = Schedules(Path(name))
        total = sum(map(schedules.run, tqdm(range(first, first + count), disable=None)), Counter())
    print(f"{count} schedules passed: {dict(total)}")
