"""Connections, states, CORS and the budget, on a server in this process, over real sockets."""

import asyncio
import contextlib
import gc
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from minispec import SamplingParams
from minispec.api.grammar_effort import QUICK_S, Effort
from minispec.api.outputs import Logprob, RequestOutput
from minispec.config import EngineConfig, ServerConfig
from minispec.engine import scheduler
from minispec.engine.core import Engine
from minispec.engine.text import logprobs
from minispec.engine.text.grammar_trial import TooSlowError, TrialProcess
from minispec.engine.text.prompts import Checked
from minispec.server import lifecycle, worker
from minispec.server.http import connections, costs, exchange, limits, pools
from minispec.server.routes.app import create_app
from minispec.server.routes.common.sampling import SamplingBody
from tests.support.models import save_model
from tests.support.servers import PATIENCE_S, Client, eventually

CONTEXT = 2**17
PAGE = "http://page.test"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True}
MEMORY, SEQUENCES = "minispec:request_memory_bytes", "minispec:open_sequences"


class LocalServer(Client):
    """It is loading until `serve`. Away from the main thread, a server leaves signals alone."""

    def __init__(self, engine, **settings):
        super().__init__()
        self.engine = engine
        self.config = ServerConfig(port=0, **settings)
        self.worker = worker.Worker(engine, self.config)
        self.app = create_app(self.worker, self.config)
        self.threads = ThreadPoolExecutor(4)
        self.port = self.threads.submit(lifecycle.claim_port, self.config).result()
        self.url = self.port.url

    def serve(self):
        self.serving = self.threads.submit(lifecycle.serve, self.worker, self.port, self.app)
        eventually(lambda: self.get("/health").is_success)
        return self

    def connect(self, data=b""):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE_S)
        connection.connect(self.port.getsockname())
        connection.sendall(data)
        return connection

    def ask(self, headers=b"", **body):
        """A connection that has sent a request, and has read nothing."""
        payload = json.dumps(body).encode()
        return self.connect(head(len(payload), headers) + payload)

    def wait_until_empty(self):
        eventually(lambda: self.metric(MEMORY) == self.metric(SEQUENCES) == 0)
        eventually(lambda: not self.engine.has_unfinished_requests())


def head(length, headers=b""):
    start = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
    return start + headers + b"Content-Length: %d\r\n\r\n" % length


def read_to_end(connection):
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while data := connection.recv(2**16):
            received += data
    return received


def hold(monkeypatch, owner, name):
    """Makes a method wait for the event that this returns. The list gets each call's arguments."""
    method, calls, go_on = getattr(owner, name), [], threading.Event()

    def held(*arguments):
        calls.append(arguments)
        assert go_on.wait(PATIENCE_S)
        return method(*arguments)

    monkeypatch.setattr(owner, name, held)
    return calls, go_on


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("m"), max_position_embeddings=CONTEXT)
    engine = Engine(EngineConfig(model, simulated_pass_ms="1:2", max_num_seqs=1024))
    yield engine
    engine.close()


@pytest.fixture
def make(engine, monkeypatch):
    servers = []
    monkeypatch.setattr(lifecycle, "exit_now", lambda _: pytest.fail("the engine is stuck"))
    monkeypatch.setattr(connections, "CHECK_S", 0.02)
    yield lambda **settings: servers.append(LocalServer(engine, **settings)) or servers[-1]
    for server in servers:
        if not server.serving.done():
            server.wait_until_empty()
        server.port.signals.first.set()
        server.serving.result()
        server.http.close()
        server.threads.shutdown()
    gc.unfreeze()


@pytest.fixture
def server(make):
    return make().serve()


class Clock:
    """The time of connections and of bodies, which passes only when a test says so."""

    def __init__(self):
        self.now_s = 0.0
        self.timeouts = []

    @contextlib.asynccontextmanager
    async def timeout(self, delay_s):
        async with asyncio.timeout(None) as timeout:
            entry = self.now_s + delay_s, asyncio.get_running_loop(), timeout
            self.timeouts.append(entry)
            try:
                yield
            finally:
                self.timeouts.remove(entry)

    def advance(self, seconds):
        self.now_s += seconds
        for due_s, loop, timeout in list(self.timeouts):
            if due_s <= self.now_s:
                loop.call_soon_threadsafe(timeout.reschedule, 0)


@pytest.fixture
def clock(monkeypatch):
    """Name it before `server`, whose first connection reads it."""
    clock = Clock()
    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    timed = SimpleNamespace(**vars(asyncio) | {"timeout": clock.timeout})
    monkeypatch.setattr(exchange, "asyncio", timed)
    return clock


def connection_of(server, client):
    """The server's side of a client's socket, while it is open."""
    everyone = list(server.port._server.server_state.connections)
    return next((each for each in everyone if each.client == client.getsockname()), None)


def give_up_unread(server, clock, client):
    """Once the buffers are full, the time that a client has for reading passes."""
    served = connection_of(server, client)
    eventually(lambda: clock.advance(limits.STALL_S + 1) or served.transport.is_closing())
    server.http.close()  # its connections have been idle for as long
    Client.__init__(server)
    server.wait_until_empty()


def test_health_tells_each_state_and_a_drain_finishes_what_is_open(make):
    server = make()

    def state():
        probe, request = server.get("/health"), server.post(prompt="Hi", max_tokens=1)
        assert server.http.head(f"{server.url}/health").status_code == probe.status_code
        assert request.status_code == probe.status_code
        return probe.status_code, probe.json()["status"]

    assert state() == (503, "loading")
    server.serve()
    assert state() == (200, "ok")
    payload = b'{"prompt": "Hi", "max_tokens": 3}'
    server.wait_until_empty()
    connection = server.connect(head(len(payload)) + payload[:1])
    eventually(lambda: server.metric(MEMORY))
    server.port.signals.first.set()
    eventually(lambda: not server.get("/health").is_success)
    assert state() == (503, "draining") and server.get("/metrics").is_success
    connection.sendall(payload[1:])
    assert b'"completion_tokens":3' in read_to_end(connection)
    server.serving.result(PATIENCE_S)


def test_a_request_that_outlasts_the_drain_is_told_why(make, engine):
    server = make(drain_timeout_s=0).serve()
    server.http.headers["X-Request-Id"] = "late"
    stream = server.stream(**ENDLESS)
    next(stream)
    server.port.signals.first.set()
    assert list(stream)[-1]["error"]["message"] == "the server is shutting down"
    server.serving.result(PATIENCE_S)
    engine.abort("late-0")


def test_a_page_can_pass_the_preflight_and_read_every_error(make):
    server = make(allowed_origins=[PAGE + "/"], api_key=["old", "new"])
    server.app.add_api_route("/broken", lambda: 1 / 0)

    def call(path, key, origin=PAGE):
        response = server.http.get(
            server.url + path,
            headers={"Origin": origin, "Authorization": f"Bearer {key}", "Connection": "close"},
        )
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert call("/v1/models", "new") == (503, PAGE)
    server.serve()
    asked = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    asked["Access-Control-Request-Headers"] = "authorization,content-type,x-stainless-os"
    preflight = server.http.options(f"{server.url}/v1/chat/completions", headers=asked)
    assert preflight.is_success and preflight.headers["access-control-allow-origin"] == PAGE
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    assert call("/v1/models", "old") == call("/v1/models", "new") == (200, PAGE)
    assert call("/v1/models", "wrong") == (401, PAGE)
    assert call("/v1/models/other", "new") == (404, PAGE)
    assert call("/v1/models", "new", "http://other.test") == (403, None)
    assert call("/broken", "new") == (500, PAGE)


def test_no_page_is_allowed_by_default(server):
    response = server.http.get(f"{server.url}/v1/models", headers={"Origin": PAGE})
    assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": PAGE}, 403),
        ({"Origin": "null", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": PAGE, "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Origin": PAGE, "Host": "page.test"}, 403),  # a name that now resolves to the server
        ({}, 200),
    ],
)
def test_a_post_that_needs_no_preflight_runs_for_no_page(server, headers, status):
    headers = {"Content-Type": "text/plain", **headers}
    body = json.dumps({"prompt": "Hi", "max_tokens": 1})
    response = server.http.post(f"{server.url}/v1/completions", content=body, headers=headers)
    assert response.status_code == status


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (head(9)[:-9], b""),
        (head(9) + b"{", b"HTTP/1.1 408"),
        (head(limits.MAX_BODY_BYTES + 1) + b"{", b"HTTP/1.1 413"),
        (b"GET /health HTTP/1.1\r\nHost: x\r\n\r\nGET /hea", b"HTTP/1.1 200"),
    ],
    ids=["silence", "half the headers", "half a body", "half a refused body", "half of a second"],
)
def test_a_stalled_connection_is_closed(clock, server, sent, answer):
    # The client keeps no connection that the server could close just as it is used again.
    server.http.get(f"{server.url}/health", headers={"Connection": "close"})
    connection = server.connect(sent)
    served = eventually(lambda: connection_of(server, connection))
    if answer.endswith(b"408"):
        eventually(lambda: clock.timeouts)
    elif answer:
        eventually(lambda: served.cycle and served.cycle.response_complete)
    eventually(lambda: clock.advance(limits.STALL_S) or served.transport.is_closing())
    assert read_to_end(connection)[:12] == answer


def test_headers_that_trickle_in_gain_no_time_but_an_answer_may_take_long(clock, server):
    stream = server.stream(**ENDLESS)
    next(stream)
    with server.connect(b"GET /health HTTP/1.1\r\nX: ") as connection:
        served = eventually(lambda: connection_of(server, connection))
        clock.advance(limits.IDLE_S - 1)
        connection.sendall(b"late")
        eventually(lambda: served.conn.trailing_data[0].endswith(b"late"))
        clock.advance(2)
        assert read_to_end(connection) == b""
    assert server.metric(SEQUENCES) == 1 and "choices" in next(stream)
    stream.close()


@pytest.mark.parametrize("stream", [True, False])
def test_an_unread_answer_is_given_up(clock, server, stream):
    server.port.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # connections inherit this
    with server.ask(prompt="x" * 1000, n=8, echo=True, logprobs=20, stream=stream) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        give_up_unread(server, clock, unread)
        assert not read_to_end(unread).endswith(b"\r\n0\r\n\r\n")


def test_at_the_most_connections_the_longest_idle_makes_room(server, monkeypatch):
    stream = server.stream(**ENDLESS)
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_CONNECTIONS", 3)
        first, second, third = server.connect(), server.connect(), server.connect()
        assert read_to_end(first) == b""
    for connection in (second, third):
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert read_to_end(connection).startswith(b"HTTP/1.1 200")
    assert server.metric(SEQUENCES) == 1
    stream.close()


def test_checks_count_in_the_queue_run_once_and_end_with_their_client(make, monkeypatch):
    server = make(max_queued_requests=2048).serve()
    shared, go_on = hold(monkeypatch, server.worker, "check_params")
    go_on.set()
    checked, go_on = hold(monkeypatch, server.worker, "check")
    with server.ask(prompt=["Hi"] * 2048, logit_bias={"5": 1}):
        eventually(lambda: checked)
        refused = server.post(prompt="Hi")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    eventually(lambda: server.metric(SEQUENCES) == 0)
    assert server.metric(MEMORY) > 0  # its thread still holds its data
    go_on.set()
    server.wait_until_empty()
    assert len(checked) == len(shared) == 1
    assert len(server.complete(["Hi"] * 3, 1)["choices"]) == 3 and len(shared) == 2


@pytest.mark.parametrize(
    ("slow", "threads"), [({"user": "x" * 2**16}, 2), ({"structured_outputs": {"regex": "a"}}, 1)]
)
def test_slow_requests_keep_no_small_one_waiting_and_never_start_once_left(
    server, monkeypatch, slow, threads
):
    check, started, go_on = server.worker.check_params, [], threading.Event()
    usual_switch_s = sys.getswitchinterval()

    def slowly(params, terms):
        if params.seed:
            started.append(params)
            assert go_on.wait(PATIENCE_S)
        return check(SamplingParams(max_tokens=1), terms)

    monkeypatch.setattr(server.worker, "check_params", slowly)
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(server.ask(prompt="Hi", seed=1, **slow))
        eventually(lambda: len(started) == threads and server.port.gate.open_requests == 8)
        assert server.complete("Hi", 1)["usage"]["completion_tokens"] == 1
    eventually(lambda: server.port.gate.open_requests == 0)
    go_on.set()
    server.wait_until_empty()
    assert len(started) == threads
    eventually(lambda: sys.getswitchinterval() == usual_switch_s)


@pytest.fixture
def trials(monkeypatch):
    """Lists the full trials as they start. Each lasts until the test releases the semaphore."""
    started, ends = [], threading.Semaphore(0)

    def run(trial, source):
        if "dear" in source:
            if trial.limit_s == QUICK_S:
                raise TooSlowError
            started.append(source)
            assert ends.acquire(timeout=PATIENCE_S)
        return source

    monkeypatch.setattr(TrialProcess, "run", run)
    yield started, ends
    ends.release(100)


def only(word):
    return {"prompt": "Hi", "structured_outputs": {"choice": [word]}}


@pytest.mark.parametrize("budget_mb", [16, 2048])
def test_known_and_cheap_grammars_wait_for_no_full_trial(make, trials, budget_mb):
    server, (started, ends) = make(request_memory_mb=budget_mb).serve(), trials
    assert server.post(**only("known")).is_success
    with contextlib.ExitStack() as stack:
        for index in range(10):
            stack.enter_context(server.ask(**only(f"dear {budget_mb} {index}")))
        eventually(lambda: started and server.port.gate.open_requests == 10)
        for word in ("known", f"new {budget_mb}"):
            assert server.post(**only(word)).json()["choices"][0]["text"] == word
    eventually(lambda: server.port.gate.open_requests == 0)
    ends.release()
    server.wait_until_empty()
    assert len(started) == 1, "those who left have no trial"


@pytest.mark.parametrize(
    "other",
    [b"Authorization: Bearer b\r\n", b"Authorization: Bearer a\r\nX-Forwarded-For: client-b\r\n"],
    ids=["key", "address"],
)
def test_clients_take_turns_at_trials(make, trials, monkeypatch, other):
    server, (started, ends) = make(api_key=["a", "b"]).serve(), trials
    run, queued = pools.ThreadPools.run, []
    monkeypatch.setattr(pools.ThreadPools, "run", lambda *a: queued.append(a[1]) or run(*a))
    with contextlib.ExitStack() as stack:
        for index in range(5):
            stack.enter_context(server.ask(b"Authorization: Bearer a\r\n", **only(f"dear {index}")))
        eventually(lambda: queued.count(Effort.FULL_TRIAL) == 5)
        stack.enter_context(server.ask(other, **only("dear to the other")))
        eventually(lambda: queued.count(Effort.FULL_TRIAL) == 6)
        ends.release(6)
        eventually(lambda: len(started) == 6)
    assert "other" in started[1]


def test_keys_and_salts_share_no_trials(make, trials):
    server, (started, ends) = make(api_key=["a", "b"]).serve(), trials
    ends.release(100)
    counts = []
    for key, salt in [("a", None), ("a", None), ("b", None), ("b", "s"), ("a", "s"), ("b", "s")]:
        server.http.headers["Authorization"] = f"Bearer {key}"
        assert server.post(**only("dear secret"), cache_salt=salt).is_success
        counts.append(len(started))
    assert counts == [1, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("keys", [None, "a", ["a", "a"]])
def test_a_lone_tenant_has_no_salt_and_so_can_use_any_drafter(make, monkeypatch, keys):
    server = make(api_key=keys).serve()
    submitted, go_on = hold(monkeypatch, server.worker, "open")
    go_on.set()
    server.http.headers["Authorization"] = "Bearer a"
    server.complete("Hi", 1)
    assert submitted[0][0].prompts[0].cache_salt == ""


def test_cached_tokens_can_be_left_out_of_usage(make):
    server = make(enable_prompt_tokens_details=False).serve()
    for path, prompt in [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": HELLO}),
    ]:
        whole = server.post(path, **prompt, max_tokens=1).json()
        *_, last = server.stream(
            path, **prompt, max_tokens=1, stream_options={"include_usage": True}
        )
        assert whole["usage"]["prompt_tokens_details"] is None
        assert last["usage"] == whole["usage"]


@pytest.mark.parametrize(("setting", "limit"), [(0, 0), (5, 5), (-1, 100), (500, 100)])
def test_max_logprobs_can_only_lower_the_limit(make, setting, limit):
    server = make(max_logprobs=setting).serve()
    for path, body, field in [
        ("/v1/completions", {"prompt": "Hi"}, "logprobs"),
        ("/v1/completions", {"prompt": "Hi"}, "prompt_logprobs"),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True}, "top_logprobs"),
        ("/v1/chat/completions", {"messages": HELLO}, "prompt_logprobs"),
    ]:
        assert server.post(path, **body, **{field: limit}, max_tokens=1).is_success
        refused = server.post(path, **body, **{field: limit + 1})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, field)


def test_the_engine_steps_between_the_prompts_that_it_adds_and_aborts(server, engine, monkeypatch):
    monkeypatch.setattr(server.worker, "admission_s", 0)
    events = []
    for name in ("add_choices", "abort", "step_overlapped"):
        method = getattr(engine, name)
        monkeypatch.setattr(engine, name, lambda *a, n=name, m=method: events.append(n) or m(*a))
    with server.ask(**ENDLESS | {"prompt": ["Hi"] * 20, "max_tokens": 10_000}):
        eventually(lambda: events.count("add_choices") == 20)
    server.wait_until_empty()
    assert events.count("abort") == 20
    assert all("step_overlapped" in pair for pair in zip(events, events[1:], strict=False))
    events.clear()
    server.complete("Hi", 1, n=20)
    assert events.index("add_choices") >= 19  # steps, one after each choice that was made
    # Here the first prompts have ended before the last is added.
    chunks = list(server.stream(prompt=["Hi"] * 20, max_tokens=1))
    assert sorted(chunk["choices"][0]["index"] for chunk in chunks) == list(range(20))


def test_large_requests_share_one_budget_and_leave_room_for_small_ones(make):
    server = make(request_memory_mb=16).serve()
    large = ENDLESS | {"n": 128, "max_tokens": 400, "logit_bias": dict.fromkeys(range(200), 0)}
    never = server.post(**large | {"prompt": ["Hi"] * 2})
    assert never.status_code == 400 and "the limit is 12" in never.json()["error"]["message"]
    server.wait_until_empty()
    with server.connect(head(8 * 10**6) + b" " * (8 * 10**6 - 1)):
        eventually(lambda: server.metric(MEMORY) > 8 * 10**6)
        refused = server.post(**large)
        assert refused.status_code == 429 and "of the server's 16" in refused.text
        assert server.complete("Hi", 1)["usage"]["completion_tokens"] == 1
    server.wait_until_empty()
    assert server.post(**large | {"max_tokens": 1}).is_success


def test_a_small_budget_has_room_for_a_grammar(make):
    server = make(request_memory_mb=16).serve()
    answer = server.post(prompt="Hi", structured_outputs={"choice": ["yes"]})
    assert answer.json()["choices"][0]["text"] == "yes"


def test_endless_headers_are_refused(server):
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * 2**25)


def test_an_answer_that_outgrows_the_limit_ends_with_the_cause(make, monkeypatch):
    monkeypatch.setattr(exchange, "ACCOUNT_S", 0.01)
    monkeypatch.setattr(costs, "OUTPUT_TOKEN", 10**4)
    server = make(request_memory_mb=4).serve()
    certain = server.post(**ENDLESS)
    assert certain.status_code == 400 and "needs 1001 MB" in certain.text
    server.wait_until_empty()
    *chunks, last = server.stream(**ENDLESS | {"ignore_eos": False})
    assert chunks and "the limit is 3" in last["error"]["message"]
    server.wait_until_empty()  # its memory stays claimed until the engine's thread has dropped it
    assert "the limit is 3" in server.post(**ENDLESS | {"ignore_eos": False}).text


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {"prompt": "é" * (2**19 + 1)}, "at most 1048576 are tokenized"),
        ("/v1/completions", {"prompt": "x" * 15 * 2**20}, "maximum context length"),
        ("/v1/completions", {"prompt": "Hi", "user": "," * 2**21}, "commas"),
        ("/detokenize", {"tokens": [5] * (2**18 + 1)}, "the limit is 262144"),
        (
            "/v1/completions",
            {"prompt": ["Hi"] * 2048, "n": 2, "stop_token_ids": [5] * 4096},
            "MB of memory",
        ),
    ],
    ids=["a text to tokenize", "a prompt", "numbers", "tokens", "sequences times entries"],
)
def test_what_would_take_too_much_memory_is_refused(server, path, body, cause):
    response = server.post(path, **body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_what_people_really_send_is_served(server):
    chat = [{"role": "user", "content": "word " * 25_600}]
    answer = server.post("/v1/chat/completions", messages=chat, max_tokens=1).json()
    assert answer["usage"]["prompt_tokens"] > 128_000
    open_ended = {"prompt": "Hi", "max_tokens": CONTEXT - 10, "stream": True}
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(server.ask(**open_ended)) for _ in range(512)]
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}


def test_logprobs_stay_packed_and_their_answer_is_never_whole_in_memory(clock, server, monkeypatch):
    """Their values are checked in test_api.py."""

    def count_objects():
        return sum(type(each) is Logprob for each in gc.get_objects())

    server.port.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    unpacked, go_on = hold(monkeypatch, logprobs, "unpack")
    go_on.set()
    scored = {"prompt": "x" * 1000, "echo": True, "logprobs": 100}
    with server.ask(**scored, max_tokens=200, ignore_eos=True) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"  # so all 120,000 have been computed
        eventually(lambda: unpacked)
        assert count_objects() < 10_000
        give_up_unread(server, clock, unread)
    # `token_logprobs` reads all 1,200 rows and fits the buffers; `top_logprobs` is held up early.
    assert sum(len(rows) for rows, *_ in unpacked) < 1200 + 600


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_is_freed_without_the_garbage_collector(server, stream):
    gc.disable()
    try:
        assert server.post(prompt="Hi", logprobs=1, stream=stream).is_success
        assert server.post(
            "/v1/chat/completions", messages=HELLO, max_tokens=2, stream=stream
        ).is_success
        assert server.post(prompt=[[5], []], stream=stream).status_code == 400
        with server.ask(**ENDLESS, stream=stream):
            eventually(lambda: server.metric("vllm:num_requests_running"))
        server.wait_until_empty()
        kinds = (Checked, RequestOutput, SamplingBody)
        eventually(lambda: not [o for o in gc.get_objects() if issubclass(type(o), kinds)], 10)
    finally:
        gc.enable()


def test_one_step_takes_only_so_much_from_the_prefix_cache(engine):
    prompt = {"prompt_token_ids": [7] * (scheduler.CACHED_TOKENS // 2 + 1)}
    for n in (1, 4):
        result = engine.add_request("long", prompt, SamplingParams(n=n, max_tokens=1))
        finished = []
        while not result.finished:
            engine.step()
            finished.append(sum(bool(output.finish_reason) for output in result.outputs))
    assert finished == [2, 4]
