"""What an operator sees: request ids, counters, the log, the watchdog and the dashboard."""

import json
import logging
import re
import signal
import time
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from minispec.config import EngineConfig
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.files import ModelFiles
from minispec.net import logbook
from minispec.server import metrics, watchdog
from tests.server.http.test_serving import ENDLESS, engine, make, server  # noqa: F401
from tests.support.servers import PATIENCE_S, Server, eventually

# ruff: noqa: F811

ROOT = Path(__file__).parents[2]
SIMULATED = str(ROOT / "tools" / "configs" / "simulated")
COMPLETIONS = {"handler": "/v1/completions", "method": "POST"}


def test_refusals_are_counted_and_logged_with_their_ids(make, caplog):
    server = make(max_queued_requests=1).serve()
    stream = server.stream(**ENDLESS)
    next(stream)
    refusals = [server.post(prompt="a secret") for _ in range(3)]
    assert [each.status_code for each in refusals] == [429] * 3
    eventually(lambda: server.metric("minispec:http_errors_total", status="429") == 3)
    assert server.metric("http_requests_total", **COMPLETIONS, status="4xx") == 3
    for refusal in refusals:
        line = rf"WARNING .*request {refusal.headers['x-request-id']} from 127.0.0.1: 429 after"
        assert len(re.findall(line, caplog.text)) == 1
    assert "a secret" not in caplog.text
    stream.close()


def test_the_gates_answers_and_unknown_paths_have_ids_and_bounded_labels(make):
    server = make()
    assert server.post(prompt="Hi").headers["x-request-id"]
    server.serve()
    for number in range(3):
        server.get(f"/nothing/{number}"), server.get(f"/v1/models/{number}")
        server.http.request(f"ODD{number}", f"{server.url}/tokenize")
    families = text_string_to_metric_families(server.get("/metrics").text)
    [counted] = [family.samples for family in families if family.name == "http_requests"]
    assert {tuple(sample.labels.values()): sample.value for sample in counted} == {
        ("/v1/completions", "POST", "5xx"): 1,
        ("none", "GET", "4xx"): 3,
        ("/v1/models/{name}", "GET", "4xx"): 3,
        ("/tokenize", "other", "4xx"): 3,
    }


@pytest.mark.parametrize("given", [b"trace-7/a=%s", b"two words", b"\xe9\x9b", b"x" * 129])
@pytest.mark.parametrize("enabled", [True, False])
def test_the_access_log_and_a_clients_own_id(make, caplog, given, enabled):
    server = make(enable_access_log=enabled).serve()
    caplog.set_level(logging.INFO, "minispec")
    body = {"prompt": "Hi", "max_tokens": 1}
    url, headers = f"{server.url}/v1/completions?key=secret", {"X-Request-Id": given}
    request_id = server.http.post(url, json=body, headers=headers).headers["x-request-id"]
    assert re.fullmatch("trace-7/a=%s" if b"trace" in given else "[0-9a-f]{32}", request_id)
    server.get("/health"), server.get("/a%0Ab%1B")
    eventually(lambda: r"GET '/a\nb\x1b'" in caplog.text)
    assert (f"request {request_id} from 127.0.0.1: 200 after" in caplog.text) == enabled
    assert "secret" not in caplog.text and "/health" not in caplog.text


def test_mistakes_cannot_flood_the_log_or_hide_a_failure(server, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "minispec")
    monkeypatch.setattr(logbook, "LINES", 5)
    server.app.add_api_route("/broken", lambda: 1 / 0)
    for _ in range(20):
        server.get("/nothing")
    request_id = server.get("/broken").headers["x-request-id"]
    eventually(lambda: f"request {request_id} from 127.0.0.1: 500" in caplog.text)
    assert caplog.text.count(": 404 after") == 5
    assert re.search(f"request {request_id} failed\nTraceback.*ZeroDivision", caplog.text, re.S)


def test_a_stream_that_fails_is_counted_and_the_engine_logs_its_id(server, engine, caplog):
    server.http.headers["X-Request-Id"] = "mine"
    stream = server.stream(**ENDLESS)
    next(stream)
    server.worker.call(lambda: setattr(next(iter(engine.scheduler.running)), "error", "broken"))
    assert list(stream)[-1]["error"]["status"] == 500
    eventually(lambda: server.metric("minispec:http_errors_total", status="500") == 1)
    assert server.metric("http_requests_total", **COMPLETIONS, status="2xx") == 1
    assert "request mine-0 failed: broken" in caplog.text


def test_the_version_and_the_pools_size(server, engine):
    assert server.get("/version").json() == {"version": metadata.version("minispec")}
    sizes = {"block_size": "16", "num_gpu_blocks": str(engine.pool.num_blocks)}
    assert server.metric("vllm:cache_config_info", **sizes) == 1


def test_a_step_that_never_ends_ends_the_server_but_a_frozen_process_lives(tmp_path):
    flags = ["--simulated-pass-ms=1:200,8:200,9:900000,256:900001", "--step-timeout-s=2"]
    with Server("target", SIMULATED, *flags, f"--draft-listen=ipc://{tmp_path}/link") as server:
        stream = server.stream(prompt=[5], max_tokens=5)
        next(stream)
        server.signal(signal.SIGSTOP)
        time.sleep(2.5)
        server.signal(signal.SIGCONT)
        assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"

        stuck = server.post(prompt=[5] * 20)
        assert (stuck.status_code, stuck.json()["error"]["message"]) == (503, "the engine has died")
        assert server.process.wait(PATIENCE_S) == 1
        line = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\S* ERROR a step has taken more than 2 s.* in wait$"
        assert re.search(line, server.log, re.M | re.S)
        assert not (tmp_path / "link").exists()


@pytest.mark.parametrize(
    ("model", "on_gpu", "low_s", "high_s"),
    [
        ("Qwen3-32B", True, 300, 300),
        ("simulated", False, 300, 2000),
        ("Qwen3-32B", False, 2 * 32e9 * 512 / 5e9, 86400),  # its products alone, at 5 GFLOP/s
    ],
)
def test_the_default_timeout_covers_the_largest_step(model, on_gpu, low_s, high_s):
    arch = read_architecture(ModelFiles.of(EngineConfig(str(ROOT / "tools/configs" / model))))
    sizes = {"max_batched_tokens": 512, "max_model_len": 32768, "num_blocks": 4096}
    runner = SimpleNamespace(arch=arch, asynchronous=on_gpu, block_size=16, **sizes)
    assert low_s <= watchdog.default_timeout_s(runner) <= high_s


def test_our_dashboard_reads_only_series_that_exist(server):
    server.complete("Hi", 2)
    known = set(re.findall(r"^[\w:]+", server.get("/metrics").text, re.M))
    for key, family in metrics.FAMILIES.items():  # which only speculation reports
        known.add(f"minispec:{family.name or key}" + "_total" * (family.kind == "counter"))
    panels = json.loads((ROOT / "monitoring" / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    read = set(re.findall(r"(?:vllm:|minispec:|http_)\w+", " ".join(queries)))
    assert len(read) > 10 and read <= known
