"""An engine's figures as Prometheus metrics."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from minispec.engine.core import Engine
from minispec.server.logline import LogLine, Status


class Family(NamedTuple):
    """What a key of `status` means. With a label, the keys are "family/value"."""

    kind: str
    help: str
    label: str = ""
    always: tuple[str, ...] = ()  # reported from the start, so that a rate sees their first rise
    name: str = ""  # if it is not the key


FAMILIES = {
    "mode": Family("gauge", "1 for the mode of the latest round.", "mode"),
    "speedup": Family("gauge", "Of the last ten or so rounds over plain decoding, with waits."),
    "round_seconds": Family("counter", "Time in decoding passes and in waits for drafts."),
    "plain_seconds": Family("counter", "Time that plain decoding would take for the same tokens."),
    "rounds": Family("counter", "Passes of the target, by the mode of their plan.", "mode"),
    "rests": Family(
        "counter",
        "Rounds in which auto rested the drafter, by the reason.",
        "cause",
        ("poor_guesses", "slow_link", "load"),
    ),
    "drafters": Family("gauge", "Drafters that are connected."),
    "drafter_judged_tokens": Family(
        "counter", "A drafter's drafts that were accepted, or were the first to fail.", "drafter"
    ),
    "drafter_accepted_tokens": Family("counter", "A drafter's drafts that were right.", "drafter"),
    "drafter_reply_seconds": Family(
        "gauge", "From asking a drafter to its first draft; a moving average.", "drafter"
    ),
    "drafter_worth": Family(
        "gauge", "Tokens that a drafter adds to a request's round, less its waits.", "drafter"
    ),
    "drafter_sessions": Family("gauge", "Requests that a drafter drafts for.", "drafter"),
    "breaker_open": Family("gauge", "Drafters that are left out for missing their deadlines."),
    "rollback_ratio": Family("gauge", "Share of requests whose prepared drafts were just wrong."),
    "critical_rollback_ratio": Family("gauge", "The ratio above which waiting for repairs pays."),
    "target_step_seconds": Family("gauge", "One pass of the target; a moving average."),
    "draft_step_seconds": Family("gauge", "One drafted token, with queueing and the network."),
    "targets": Family("gauge", "Targets that this drafter is connected to."),
    "sessions": Family("gauge", "Requests of targets that this drafter drafts for."),
    "seconds": Family(
        "counter",
        "A drafter's time in steps, for its users or drafting.",
        "work",
        (),
        "busy_seconds",
    ),
    "events": Family(
        "counter",
        "Things that happened in speculation, such as timeouts and rollbacks.",
        "event",
        ("timeouts", "breaker_trips", "resync", "full"),
    ),
    "dropped": Family(
        "counter",
        "Messages of the draft link that were not used, by the reason.",
        "cause",
        ("stale", "malformed", "queue_full", "expired", "refused"),
        "messages_dropped",
    ),
}
ALWAYS = ("rounds", "rests", "events", "dropped")


class Monitor(Collector):
    def __init__(self, engine: Engine, status: Callable[[], Status]) -> None:
        self.engine = engine
        self.status = status
        self.log_now_and_then = LogLine(engine, status).now_and_then
        self._labels: dict[str, str] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def exposition(self, model_name: str) -> bytes:
        self._labels = {"model_name": model_name}
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_engine()
        yield from self._of_speculation()
        yield from self._of_status()

    def _of_engine(self) -> Iterator[Metric]:
        """Under vLLM's names, for its dashboards."""
        stats, scheduler = self.engine.stats, self.engine.scheduler
        for name, value, meaning in (
            ("num_requests_running", len(scheduler.running), "Sequences that hold KV blocks."),
            ("num_requests_waiting", len(scheduler.waiting), "Sequences that wait for room."),
            ("kv_cache_usage_perc", self.engine.pool.usage, "Share of the KV pool in use, 0 to 1."),
        ):
            yield self._metric(f"vllm:{name}", Family("gauge", meaning), {"": value})
        for name, value, meaning in (
            ("prompt_tokens", stats.prompt_tokens, "Tokens of the prompts that were read."),
            ("generation_tokens", stats.generation_tokens, "Tokens that were generated."),
            ("num_preemptions", scheduler.preemptions, "Times that a sequence lost its blocks."),
            ("prefix_cache_queries", stats.prompt_tokens, "Prompt tokens sought in the cache."),
            ("prefix_cache_hits", stats.cached_prompt_tokens, "Prompt tokens found in the cache."),
        ):
            yield self._metric(f"vllm:{name}", Family("counter", meaning), {"": value})
        yield self._cache_config()
        family = Family("counter", "Sequences that ended, by the reason.", "finished_reason")
        reasons = {why: stats.finished[why] for why in ("stop", "length", "abort", "error")}
        yield self._metric("vllm:request_success", family, reasons)
        for histogram in stats.histograms.values():
            for metric in histogram.collect():
                metric.samples = [
                    s._replace(labels=self._labels | s.labels) for s in metric.samples
                ]
                yield metric

    def _cache_config(self) -> Metric:
        """Load balancers such as the Gateway API's read the pool's size here."""
        pool = self.engine.pool
        settings = {
            "block_size": pool.block_size,
            "num_gpu_blocks": pool.num_blocks,
            "enable_prefix_caching": pool.prefix_caching,
            "gpu_memory_utilization": self.engine.config.gpu_memory_utilization,
        }
        metric = Metric("vllm:cache_config_info", "The KV pool's settings, as labels.", "gauge")
        metric.add_sample(metric.name, self._labels | {k: str(v) for k, v in settings.items()}, 1)
        return metric

    def _of_speculation(self) -> Iterator[Metric]:
        stats, totals = self.engine.stats, self.engine.stats.speculation
        for name, value, meaning in (
            ("vllm:spec_decode_num_drafts", totals.rounds, "Proposals that were verified."),
            ("vllm:spec_decode_num_draft_tokens", totals.drafted, "Drafts that were verified."),
            (
                "vllm:spec_decode_num_accepted_tokens",
                totals.accepted,
                "Verified drafts that stood.",
            ),
            ("minispec:proposals_dropped", stats.dropped_proposals, "Proposals that were no tree."),
        ):
            yield self._metric(name, Family("counter", meaning), {"": value})
        drafted = stats.drafted_at
        for name, counts, meaning in (
            ("draft", drafted, "Proposals that had a draft at this depth, from 0."),
            ("accepted", stats.accepted_at, "Proposals whose draft at this depth stood, from 0."),
        ):
            values = {str(depth): counts[depth] for depth in range(len(drafted) or 1)}
            family = Family("counter", meaning, "position")
            yield self._metric(f"vllm:spec_decode_num_{name}_tokens_per_pos", family, values)

    def _of_status(self) -> Iterator[Metric]:
        readings = {key: dict.fromkeys(FAMILIES[key].always, 0.0) for key in ALWAYS}
        for key, reading in self.status().items():
            key, _, value = key.partition("/")
            own = {reading: 1.0} if isinstance(reading, str) else {value: reading}
            readings.setdefault(key, {}).update(own)
        for key, values in readings.items():
            name = re.sub(r"\W", "_", key, flags=re.ASCII)
            meaning = f"{key}, as the proposer's own status reports it."
            family = FAMILIES.get(key, Family("gauge", meaning, "" if "" in values else name))
            yield self._metric(f"minispec:{family.name or name}", family, values)

    def _metric(self, name: str, family: Family, values: Mapping[str, float]) -> Metric:
        metric = Metric(name, family.help, family.kind)
        for key, value in values.items():
            labels = self._labels | ({family.label: key} if family.label else {})
            metric.add_sample(f"{name}_total" if family.kind == "counter" else name, labels, value)
        return metric
