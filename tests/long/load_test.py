"""Flood a tiny target and drafter over loopback with valid, cancelled and malformed requests.

Unlike `tests.long.soak`, it runs real passes, and checks every token against `transformers`.
Run from the repository's root: python -m tests.long.load_test [REQUESTS] [STREAMS]
"""

import argparse
import asyncio
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import httpx

from tests.support.engines import random_prompts
from tests.support.models import reference_greedy, save_model
from tests.support.servers import ALWAYS_DRAFT, Server, eventually

REQUESTS, STREAMS = 10_000, 256
TOKENS = 8
MALFORMED = [b"{", b'{"prompt": [99999]}', b'{"prompt": "a", "top_p": 2}', b'{"prompt": 1}']


async def send_one(http, rng, prompt, expected):
    """Returns which kind of request it was. A valid one must get the `expected` tokens."""
    kind = rng.random()
    if kind < 0.05:
        response = await http.post("/v1/completions", content=rng.choice(MALFORMED))
        assert response.status_code == 400, response.text
        return "malformed"
    cancel, tokens = kind < 0.15, []
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 500 if cancel else len(expected)}
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
    async with http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, await response.aread()
        if cancel and kind < 0.10:
            return "cancelled in the queue"
        async for line in response.aiter_lines():
            if cancel:
                return "cancelled while decoding"
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                assert "error" not in chunk, chunk
                tokens += chunk["choices"][0]["token_ids"]
    assert tokens == expected
    return "valid"


async def flood(url, cases, streams):
    """The streams share `cases`, an iterator of prompts and their tokens. Returns a tally."""
    rng, seen = random.Random(0), Counter()

    async def stream():
        async with httpx.AsyncClient(
            base_url=url, timeout=300, trust_env=False, verify=False
        ) as http:
            for prompt, expected in cases:
                kind = await send_one(http, rng, prompt, expected)
                seen[kind] += 1

    await asyncio.gather(*(stream() for _ in range(streams)))
    return dict(seen)


def check_nothing_is_left(target, *drafters):
    for server in (target, *drafters):
        for gauge in ("vllm:kv_cache_usage_perc", "minispec:request_memory_bytes"):
            eventually(lambda server=server, gauge=gauge: server.metric(gauge) == 0)
        assert "Traceback" not in server.log, server.log
    accepted = target.metric("vllm:spec_decode_num_accepted_tokens_total")
    print(f"no valid request failed, and no block is left; {accepted:.0f} drafts accepted")


def draw(cases, total, servers):
    for number, case in enumerate(random.Random(0).choices(cases, k=total), 1):
        yield case
        if number % max(1, total // 10) == 0:
            sizes = [round(server.resident_mb()) for server in servers]
            print(f"{number} requests: target and drafter hold {sizes} MB", flush=True)


def main(total=REQUESTS, streams=STREAMS):
    with tempfile.TemporaryDirectory() as name:
        folder, address = Path(name), f"ipc://{name}/link"
        big, small = (save_model(folder / str(n), noise=n, num_hidden_layers=1) for n in (0, 0.08))
        prompts = random_prompts(range(4, 44))
        cases = [(prompt, reference_greedy(big, prompt, TOKENS)) for prompt in prompts]
        with (
            Server(
                "target", big, "--draft-listen", address, "--num-kv-blocks=2048", ALWAYS_DRAFT
            ) as target,
            Server("draft", small, "--target", address, "--num-kv-blocks=2048") as drafter,
        ):
            target.wait_for_drafters(1)
            print(asyncio.run(flood(target.url, draw(cases, total, [target, drafter]), streams)))
            check_nothing_is_left(target, drafter)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("requests", type=int, nargs="?", default=REQUESTS)
    parser.add_argument("streams", type=int, nargs="?", default=STREAMS)
    args = parser.parse_args()
    main(args.requests, args.streams)
