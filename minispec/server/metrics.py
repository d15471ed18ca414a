"""An engine's figures, as Prometheus metrics and as a periodic log line."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from minispec.engine.core import Engine
from minispec.outputs import Speculation

log = logging.getLogger(__name__)

# A status key "family/value" is a counter with one label. These values are reported from the
# start, so that a rate over them sees their first rise.
FAMILIES = {
    "rounds": ("mode", ()),
    "events": ("event", ("timeouts", "breaker_trips", "resync", "full")),
    "dropped": ("cause", ("stale", "malformed", "queue_full", "expired", "refused")),
}
NAMES = {"dropped": "messages_dropped"}


class Monitor(Collector):
    def __init__(self, engine: Engine, status: Callable[[], dict[str, float | str]]) -> None:
        self.engine = engine
        self.status = status
        self._labels: dict[str, str] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._logged = (engine.clock(), 0, 0.0, Speculation())

    def exposition(self, model_name: str) -> bytes:
        self._labels = {"model_name": model_name}
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engine, stats, speculation = self.engine, self.engine.stats, self.engine.stats.speculation
        for name, value in {
            "num_requests_running": len(engine.scheduler.running),
            "num_requests_waiting": len(engine.scheduler.waiting),
            "kv_cache_usage_perc": engine.pool.usage,
        }.items():
            yield self._metric(f"vllm:{name}", "gauge", {"": value})
        for name, value in {
            "prompt_tokens": stats.prompt_tokens,
            "generation_tokens": stats.generation_tokens,
            "num_preemptions": engine.scheduler.preemptions,
            "prefix_cache_queries": stats.prompt_tokens,
            "prefix_cache_hits": stats.cached_prompt_tokens,
            "spec_decode_num_drafts": speculation.rounds,
            "spec_decode_num_draft_tokens": speculation.drafted,
            "spec_decode_num_accepted_tokens": speculation.accepted,
        }.items():
            yield self._metric(f"vllm:{name}", "counter", {"": value})
        positions = {str(i): stats.accepted_at[i] for i in range(len(stats.accepted_at) or 1)}
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        yield self._metric(name, "counter", positions, "position")
        reasons = {reason: stats.finished[reason] for reason in ("stop", "length", "abort")}
        yield self._metric("vllm:request_success", "counter", reasons, "finished_reason")
        yield self._metric("minispec:proposals_dropped", "counter", {"": stats.dropped_proposals})
        for histogram in (stats.first_token, stats.per_token, stats.end_to_end):
            for metric in histogram.collect():
                metric.samples = [
                    s._replace(labels=self._labels | s.labels) for s in metric.samples
                ]
                yield metric

        status = self.status()
        for key, reading in status.items():
            if isinstance(reading, str):
                yield self._metric(f"minispec:{key}", "gauge", {reading: 1}, key)
            elif "/" not in key:
                yield self._metric(f"minispec:{key}", "gauge", {"": reading})
        for family, (label, always) in FAMILIES.items():
            values = dict.fromkeys(always, 0.0) | {
                key.partition("/")[2]: float(count)
                for key, count in status.items()
                if key.startswith(f"{family}/")
            }
            yield self._metric(f"minispec:{NAMES.get(family, family)}", "counter", values, label)

    def log_now_and_then(self, interval_s: float) -> None:
        engine, stats = self.engine, self.engine.stats
        then_s, tokens_then, guesses_then, before = self._logged
        if (elapsed_s := engine.clock() - then_s) < interval_s:
            return
        status, now = self.status(), dataclasses.replace(stats.speculation)
        guesses = float(status.get("events/guesses", 0))
        self._logged = (then_s + elapsed_s, stats.generation_tokens, guesses, now)
        if stats.generation_tokens == tokens_then and guesses == guesses_then:
            return
        parts = [
            f"{(stats.generation_tokens - tokens_then) / elapsed_s:.1f} tokens/s",
            f"running {len(engine.scheduler.running)}",
            f"waiting {len(engine.scheduler.waiting)}",
            f"KV {engine.pool.usage:.0%}",
        ]
        if rounds := now.rounds - before.rounds:
            parts.append(f"accepted length {1 + (now.accepted - before.accepted) / rounds:.2f}")
        if guesses > guesses_then:
            parts.append(f"{(guesses - guesses_then) / elapsed_s:.1f} drafts/s")
        parts += [
            f"{k} {status[k]}" for k in ("mode", "drafters", "targets", "sessions") if k in status
        ]
        log.info("%s", ", ".join(parts))

    def _metric(self, name: str, kind: str, values: Mapping[str, float], label: str = "") -> Metric:
        metric = Metric(name, name.partition(":")[2].replace("_", " "), kind)
        for key, value in values.items():
            labels = self._labels | ({label: key} if label else {})
            metric.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
        return metric
