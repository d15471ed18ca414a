"""The HTTP API of a real target with a real remote drafter, as real clients use it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from minispec.server.http import limits
from tests.support.engines import random_prompts
from tests.support.models import BOS, VOCAB, reference_greedy, reference_logits, save_model
from tests.support.servers import ALWAYS_DRAFT, Server, eventually

[PROMPT] = random_prompts([12])
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
KEY = "sesame"
LONG = 30_000  # tokens: minutes of work, so such a request ends only by being cancelled


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    roomy = {"max_position_embeddings": 2**15}
    big, small = (save_model(tmp_path_factory.mktemp("m"), noise=n, **roomy) for n in (0, 0.08))
    flags = ["--served-model-name=tiny", "--reasoning-parser=qwen3", "--max-num-seqs=8"]
    flags += ["--max-queued-requests=16", "--log-interval-s=0.2", "--draft-timeout-ms=2000"]
    with Server("target", big, "--draft-listen=tcp://127.0.0.1:*", ALWAYS_DRAFT, *flags) as target:
        address = target.logged(r"connect at (\S+)")[1]
        with Server("draft", small, "--target", address, "--api-key", KEY) as drafter:
            target.wait_for_drafters(1)
            yield target, drafter


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def hang_up_later(server, **body):
    """A connection that has sent a request, and reads nothing."""
    url, payload = httpx.URL(server.url), json.dumps({"ignore_eos": True, **body})
    connection = socket.create_connection((url.host, url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(payload)}\r\n\r\n"
    connection.sendall((head + payload).encode())
    return connection


def test_a_completion_is_transformers_own(server, client, target, tokenizer):
    extra = {"ignore_eos": True, "return_token_ids": True}
    answer = client.completions.create(
        model="tiny", prompt=PROMPT, max_tokens=30, temperature=0, extra_body=extra
    )
    expected = reference_greedy(target, PROMPT, 30)
    [choice] = answer.choices
    assert (choice.token_ids, choice.finish_reason) == (expected, "length")
    assert choice.text == tokenizer.hf.decode(expected, skip_special_tokens=True)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (12, 30)
    assert 0 < answer.speculation["accepted"] < answer.speculation["drafted"]
    opted_out = server.complete(PROMPT, 30, speculative=False)
    assert opted_out["choices"][0]["token_ids"] == expected
    assert opted_out["speculation"] == {"rounds": 0, "drafted": 0, "accepted": 0}


def test_a_streamed_chat_equals_the_whole_one(client):
    request = {
        "model": "tiny",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "max_completion_tokens": 25,
        "seed": 4,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 3,
        "extra_body": {"ignore_eos": True, "skip_special_tokens": False},
        **dict.fromkeys(["stop", "temperature", "top_p", "logit_bias", "max_tokens", "tools"]),
    }
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.completion_tokens) == ([], 50) and last.speculation["rounds"]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant" and own[0].logprobs.content
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        entries = [entry for part in own for entry in part.logprobs.content]
        assert [e.token for e in entries] == [e.token for e in choice.logprobs.content]
        assert all(len(entry.top_logprobs) == 3 for entry in entries)
        raw = bytes(byte for entry in entries for byte in entry.bytes)
        assert raw.decode(errors="replace") == choice.message.content


def test_what_the_benchmark_clients_need(server):
    [card] = server.get("/v1/models").json()["data"]
    assert card["id"] == "tiny" and card["root"]
    assert server.get("/health").json() == {"status": "ok", "drafters": 1}
    chunks = list(server.stream(prompt="Hi", max_tokens=9, best_of=1, stop=None, lora_path=None))
    assert all(c["choices"][0]["token_ids"] and "usage" not in c for c in chunks)
    assert "speculation" in chunks[-1]
    options = {"include_usage": True, "continuous_usage_stats": True}
    count = 0
    for chunk in server.stream(CHAT, messages=HELLO, max_tokens=9, stream_options=options):
        count += sum(len(choice["token_ids"]) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == count
    assert count == 9 and chunk["choices"] == []


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_position_of_a_batch_even_after_a_cache_hit(server, target, max_tokens):
    prompts = random_prompts([40, 35])
    server.complete(prompts, 1)
    assert server.complete(prompts, 1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    answer = server.complete(prompts, max_tokens, echo=True, logprobs=1)
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        tokens, found = prompt + choice["token_ids"], choice["logprobs"]
        rows = reference_logits(target, tokens).log_softmax(-1)[:-1]
        assert found["token_logprobs"][0] is None and found["top_logprobs"][0] is None
        expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=True)]
        assert found["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
        best = [max(top.values()) for top in found["top_logprobs"][1:]]
        assert best == pytest.approx(rows.amax(-1).tolist(), abs=1e-4)


def test_reasoning_comes_apart_from_the_answer(server, tokenizer):
    letter = {str(tokenizer.encode("x")[1]): 100}
    for thinking, expected in ((True, ("xxx", "")), (False, (None, "xxx"))):
        options = {"chat_template_kwargs": {"enable_thinking": thinking}, "logit_bias": letter}
        [choice] = server.post(CHAT, messages=HELLO, max_tokens=3, **options).json()["choices"]
        assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == expected


def test_tokenizer_routes(server, tokenizer):
    tokens = server.post("/tokenize", prompt="the 漢").json()["tokens"]
    assert tokens == tokenizer.hf("the 漢").input_ids
    assert server.post("/detokenize", tokens=tokens[1:]).json() == {"prompt": "the 漢"}
    assert server.post("/tokenize", messages=HELLO).json()["tokens"].count(BOS) == 1
    assert server.post("/detokenize", tokens=[-1]).status_code == 400
    assert server.get("/tokenizer_info").json()["eos_token"] == "</s>"


@pytest.mark.parametrize(
    "bad",
    [
        {"top_p": -0.1},
        {"temperature": "hot"},
        {"max_tokens": -1},
        {"n": limits.MAX_N + 1},
        {"n": 17},
        {"logprobs": limits.MAX_LOGPROBS + 1},
        {"stop": ["x"] * (limits.MAX_STOP_STRINGS + 1)},
        {"stop": 5},
        {"logprobs": 100, "n": 8, "max_tokens": LONG},
        {"logit_bias": {"word": 1}},
        {"logit_bias": {str(VOCAB): 1}},
        {"prompt": [VOCAB]},
        {"prompt": [1, "a"]},
        {"prompt": [[1], []]},
        {"prompt": []},
        {"prompt": None},
        {"prompt": "x" * 2**15},
        {"prompt": "x" * 2**22},
        {"best_of": 3},
        {"suffix": "end"},
        {"guided_json": {"type": "object"}},
        {"messages": []},
        {"messages": [{"role": "tool", "content": "4"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"tools": [{"type": "function"}], "messages": HELLO},
        {"response_format": {"type": "json_schema"}, "messages": HELLO},
        {"chat_template_kwargs": {"chat_template": "mine"}, "messages": HELLO},
    ],
    ids=lambda bad: str(bad)[:50],
)
def test_a_bad_field_gets_a_400_that_names_it(server, bad):
    response = (
        server.post(CHAT, **bad) if "messages" in bad else server.post(**{"prompt": "Hi", **bad})
    )
    assert response.status_code == 400
    assert next(iter(bad)) in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"temperature": -1}, "temperature", "400"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage", "400"),
        ({"logit_bias": {str(VOCAB): 1}}, "logit_bias", "400"),
        ({"cache_salt": ""}, "cache_salt", "400"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens", "400"),
        ({"stop": 5}, "stop", "400"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs", "400"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs", "400"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages", "400"),
        ({"max_tokens": 2**16, "truncate_prompt_tokens": -1}, "max_tokens", "400"),
        ({"truncate_prompt_tokens": 2**16}, "truncate_prompt_tokens", "400"),
        (
            {"messages": [{"role": "user", "content": "x" * 2**15}]},
            "messages",
            "context_length_exceeded",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_as_openai_specifies(client, fields, param, code):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, extra_body=fields)
    error = openai.types.ErrorObject.model_validate(caught.value.body, strict=True)
    assert (error.param, error.code, error.status) == (param, code, 400)
    assert code == "400" or "this model's maximum context length is" in error.message


def test_truncation_keeps_the_end_and_a_salt_separates_caches(server):
    [prompt] = random_prompts([60], 7)
    [choice] = server.complete(prompt, 4, truncate_prompt_tokens=9)["choices"]
    assert choice["prompt_token_ids"] == prompt[-9:]
    chat = server.post(CHAT, messages=HELLO, max_tokens=1, truncate_prompt_tokens=5).json()
    assert chat["usage"]["prompt_tokens"] == 5 and chat["choices"][0]["message"]["refusal"] is None
    usages = [server.complete(prompt, 1, cache_salt=salt)["usage"] for salt in "aab"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 48, 0]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "a", "temperature": 1e999}', 400),
        (b'{"prompt": "a", "user": ' + b"[" * 40 + b"]" * 40 + b"}", 400),
        (b"[" * 100_000, 400),
        (b" " * (limits.MAX_BODY_BYTES + 1), 413),
        (b'{"prompt": "a", "model": "other"}', 404),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_body(server, content, status):
    response = server.http.post(f"{server.url}/v1/completions", content=content)
    assert response.status_code == status and response.json()["error"]["message"]


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-30, "seed": -(2**63)},
        {"temperature": 1e6, "top_p": 1e-300},
        {"temperature": 1e-5, "repetition_penalty": 1e-6, "min_p": 1, "top_k": 2**31},
        {
            "temperature": 1,
            "min_tokens": 8,
            "stop_token_ids": list(range(VOCAB - 1)),
            "logprobs": 100,
        },
    ],
    ids=lambda extreme: str(extreme)[:50],
)
def test_extreme_settings_poison_nothing(server, target, extreme):
    with ThreadPoolExecutor() as pool:
        normal = pool.submit(server.complete, PROMPT, 30)
        assert server.complete(PROMPT, 8, **extreme)["usage"]["completion_tokens"] == 8
    assert normal.result()["choices"][0]["token_ids"] == reference_greedy(target, PROMPT, 30)


def test_the_drafter_serves_its_own_model_to_those_with_its_key(servers, drafter):
    url = servers[1].url
    with openai.OpenAI(base_url=f"{url}/v1", api_key="wrong") as client:
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        client.api_key = KEY
        [model], extra = client.models.list(), {"ignore_eos": True, "return_token_ids": True}
        answer = client.completions.create(
            model=model.id, prompt=PROMPT, temperature=0, extra_body=extra
        )
    assert answer.choices[0].token_ids == reference_greedy(drafter, PROMPT, 16)
    assert servers[1].post("/tokenize", prompt="a").status_code == 401
    assert servers[1].get("/health").json()["targets"] == 1


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_disconnect_frees_the_blocks_on_both_servers(servers, stream, stage):
    def aborts():
        return target.metric("vllm:request_success_total", finished_reason="abort")

    target, prompt = servers[0], random_prompts([LONG if stage == "prefill" else 5], stream)[0]
    before = aborts()
    with hang_up_later(target, prompt=prompt, max_tokens=LONG, stream=stream):
        eventually(lambda: all(each.metric("vllm:kv_cache_usage_perc") for each in servers))
    eventually(lambda: not any(each.metric("vllm:kv_cache_usage_perc") for each in servers))
    eventually(lambda: aborts() == before + 1)  # it is counted after its blocks are freed


def test_a_full_queue_gets_429_and_empties_when_its_clients_leave(server):
    with hang_up_later(server, prompt=PROMPT, max_tokens=LONG, n=8):
        eventually(lambda: server.metric("vllm:num_requests_running") == 8)
        with hang_up_later(server, prompt=PROMPT, n=8, stream=True):
            eventually(lambda: server.metric("vllm:num_requests_waiting") == 8)
            refused = server.post(prompt="Hi")
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        eventually(lambda: server.metric("vllm:num_requests_waiting") == 0)
    eventually(lambda: server.metric("vllm:num_requests_running") == 0)


def test_a_reader_that_reads_nothing_stalls_nobody(server):
    before = server.metric("vllm:generation_tokens_total")
    with hang_up_later(server, prompt=PROMPT, max_tokens=400, n=7, logprobs=100, stream=True):
        eventually(lambda: server.metric("vllm:generation_tokens_total") == before + 2800)
        assert server.complete(PROMPT)["usage"]["completion_tokens"] == 40


def test_requests_are_served_while_a_huge_text_is_tokenized(server):
    served = 0
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(server.post, "/tokenize", prompt="the in er " * 100_000)
        while not huge.done():
            served += server.complete(PROMPT, 1)["usage"]["completion_tokens"]
    assert huge.result().json()["count"] > 350_000 and served > 3


def test_metrics_and_the_log_count_tokens_and_hold_no_text(server):
    names = {
        "prompt": "vllm:prompt_tokens_total",
        "generated": "vllm:generation_tokens_total",
        "first": "vllm:time_to_first_token_seconds_count",
        "rounds": "vllm:spec_decode_num_drafts_total",
        "drafted": "vllm:spec_decode_num_draft_tokens_total",
        "accepted": "vllm:spec_decode_num_accepted_tokens_total",
        "by position": "vllm:spec_decode_num_accepted_tokens_per_pos_total",
    }
    before = {key: server.metric(name) for key, name in names.items()}
    answer = server.complete("a confidential matter", 300)
    assert {key: server.metric(name) - before[key] for key, name in names.items()} == {
        "prompt": answer["usage"]["prompt_tokens"],
        "generated": 300,
        "first": 1,
        "by position": answer["speculation"]["accepted"],
        **answer["speculation"],
    }
    assert server.metric("minispec:messages_dropped_total", cause="malformed") == 0
    server.logged(r"tokens/s.*accepted length \d.*mode \w+, drafters 1")
    assert "confidential" not in server.log + server.get("/metrics").text
    assert "Traceback" not in server.log
