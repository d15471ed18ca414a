"""Flood a tiny target and drafter over loopback with valid, cancelled and malformed requests.

Run from the repository's root: python -m tools.load_test [REQUESTS] [STREAMS]
"""

import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx
import psutil

from tests.support.engines import random_prompts
from tests.support.models import reference_greedy, save_model
from tests.support.servers import ALWAYS_DRAFT, Server, eventually

TOKENS = 8
MALFORMED = [b"{", b'{"prompt": [99999]}', b'{"prompt": "a", "top_p": 0}', b'{"prompt": 1}']


async def flood(servers, cases, total, streams):
    rng, seen, numbers = random.Random(0), Counter(), iter(range(1, total + 1))
    url, processes = servers[0].url, [psutil.Process(server.process.pid) for server in servers]

    async def one(http):
        kind, (prompt, expected) = rng.random(), rng.choice(cases)
        if kind < 0.05:
            assert (
                await http.post("/v1/completions", content=rng.choice(MALFORMED))
            ).status_code == 400
            return "malformed"
        cancel, tokens = kind < 0.15, []
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 500 if cancel else TOKENS}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        async with http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200
            if cancel and kind < 0.10:
                return "cancelled in the queue"
            async for line in response.aiter_lines():
                if cancel:
                    return "cancelled while decoding"
                if line.startswith("data: {"):
                    tokens += json.loads(line[6:])["choices"][0]["token_ids"]
        assert tokens == expected
        return "valid"

    async def stream():
        async with httpx.AsyncClient(
            base_url=url, timeout=300, trust_env=False, verify=False
        ) as http:
            for number in numbers:
                kind = await one(http)
                seen[kind] += 1
                if number % max(1, total // 10) == 0:
                    sizes = [round(process.memory_info().rss / 1e6) for process in processes]
                    print(f"{number} requests: target and drafter hold {sizes} MB", flush=True)

    await asyncio.gather(*(stream() for _ in range(streams)))
    return seen


def main(total=10_000, streams=256):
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
            print(dict(asyncio.run(flood([target, drafter], cases, total, streams))))
            for server in (target, drafter):
                eventually(lambda server=server: server.metric("vllm:kv_cache_usage_perc") == 0)
                assert "Traceback" not in server.log, server.log
            accepted = target.metric("vllm:spec_decode_num_accepted_tokens_total")
            print(f"no valid request failed, and no block is left; {accepted:.0f} drafts accepted")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
