"""A target on a simulated H200 with a good, a useless and a distant drafter, which come and go.

After each change it has 20 s to get back to 95% of its speed with the good drafter alone. The
requests are like GSM8K's. Run from the repository's root, with nothing else running:

    python -m tests.long.uneven_drafters [--streams 32] [--policy auto]
"""

import argparse
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from dataclasses import replace

from minispec import LLM, SamplingParams
from minispec.assemble import build_drafter
from minispec.bench.relay import Relay
from minispec.config import DrafterConfig, EngineConfig
from minispec.engine.device import collector

CARD = {"simulated_gpu": "h200", "threads": 1, "num_kv_blocks": 16_600}
GOOD, USELESS, ROUND_TRIP_S = 0.84, 0.0, 0.04
SETTLE_S, STRETCH_S, ANSWER_TOKENS = 20, 12, 1024


def draft(link, name, acceptance, joins):
    if name == "distant":
        Relay(f"{link}-far", link, ROUND_TRIP_S)
    config = DrafterConfig([f"ipc://{link}{'-far' * (name == 'distant')}"], name)
    engine = EngineConfig("tools/configs/Qwen3-0.6B", **CARD)
    joins.wait()
    service = build_drafter(engine, config)
    collector.calm()
    while True:
        if service.drafter.config.synthetic_acceptance != acceptance.value:
            service.drafter.config = replace(config, synthetic_acceptance=acceptance.value)
        service.step()
        if not service.busy:
            service.link.arrived.wait(1)


class Drafter:
    """Its imports are done before it is told to join, so that they disturb no measurement."""

    def __init__(self, link, name, acceptance):
        context = multiprocessing.get_context("spawn")
        self.name, self.joins = name, context.Event()
        self.acceptance = context.RawValue("d", acceptance)
        arguments = link, name, self.acceptance, self.joins
        self.process = context.Process(target=draft, args=arguments, daemon=True)
        self.process.start()


class Target:
    def __init__(self, llm, streams):
        self.engine, self.rng, self.numbers = llm.engine, random.Random(0), itertools.count()
        self.prefix, self.open_ids = self.rng.choices(range(264), k=800), set()
        for stream in range(streams):
            self.add(stream * ANSWER_TOKENS // streams)

    def add(self, written=0):
        prompt = self.prefix + self.rng.choices(range(264), k=70 + written)
        params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS - written, ignore_eos=True)
        self.open_ids.add(
            self.engine.add_request(str(next(self.numbers)), prompt, params).request_id
        )

    def run(self, seconds):
        """Returns its tokens a second."""
        started_s, before = time.monotonic(), self.engine.stats.generation_tokens
        while (elapsed_s := time.monotonic() - started_s) < seconds:
            results = []
            self.engine.step_overlapped(results.extend)
            for ended in self.open_ids & {each.request_id for each in results if each.finished}:
                self.open_ids.remove(ended)
                self.add()
        return (self.engine.stats.generation_tokens - before) / elapsed_s

    def admit(self, drafter):
        drafter.joins.set()
        while f"drafter_sessions/{drafter.name}" not in self.engine.proposer.status():
            assert drafter.process.is_alive()
            self.run(0.1)

    def report(self, event, alone):
        """The stretch ends when the time to settle does."""
        early = [round(self.run(2) / alone, 2) for _ in range((SETTLE_S - STRETCH_S) // 2)]
        share, status = self.run(STRETCH_S) / alone, self.engine.proposer.status()
        shown = {key: round(status[key], 2) for key in status if key.startswith("drafter_worth")}
        print(f"{event}: {share:.3f} of its speed, after {early} in steps of 2 s; {shown}")
        return share


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--policy", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        link = f"{folder}/link"
        qualities = {"alone": GOOD, "useless": USELESS, "distant": GOOD, "good": GOOD, "back": GOOD}
        first, useless, distant, good, back = [Drafter(link, *each) for each in qualities.items()]
        speculative = {"listen": f"ipc://{link}", "policy": args.policy}
        with LLM("tools/configs/Qwen3-32B", speculative, **CARD) as llm:
            target = Target(llm, args.streams)
            target.admit(first)
            target.run(10)
            print(f"The good drafter alone: {(alone := target.run(25)):.0f} tokens/s")
            first.process.kill()
            for drafter in (useless, distant, good):
                target.run(3)
                target.admit(drafter)
            shares = [target.report("The good one joins last", alone)]
            good.process.kill()
            target.admit(back)
            shares.append(target.report("It is killed, and comes back", alone))
            useless.acceptance.value, back.acceptance.value = GOOD, USELESS
            shares.append(target.report("It swaps with the useless one", alone))
    sys.exit(0 if min(shares) >= 0.95 else "it stayed slow")


if __name__ == "__main__":
    main()
