"""Time the work outside the forward pass at one and ten times the prompt, output and queue length.

Run from the repository's root: python -m tests.long.scaling
"""

import argparse
import tempfile
import time

import torch

from minispec.server.routes.completions import CompletionBody, CompletionRenderer
from tests.support.engines import greedy, random_prompts
from tests.support.models import VOCAB, save_model
from tests.support.world import World

BASE = {"prompt": 1000, "output": 300, "queue": 200}
CASES = {"prompt": {"output": 300, "queue": 1}, "output": {"prompt": 8, "queue": 1}}
CASES["queue"] = {"prompt": 8, "output": 4}


def microseconds_per_token(model, prompt, output, queue):
    """Both engines, the link and the stream's rendering, with the forward passes stubbed out."""
    sizes = {"block_size": 16, "num_kv_blocks": 2048, "max_num_seqs": 8}
    world = World(model, **sizes)
    node = world.add_drafter(model, **sizes)
    row = torch.zeros(1, VOCAB).index_fill_(1, torch.tensor([70]), 50)
    for engine in (world.engine, node.engine):
        engine.runner.run_shard = lambda batch: row.repeat(len(batch.logit_rows), 1)
    params = greedy(output, stop=["never"], repetition_penalty=1.1, logprobs=1)
    body = CompletionBody(prompt="", stream=True, logprobs=1)
    engine, renderers = world.engine, {}
    for index, tokens in enumerate(random_prompts([prompt] * queue)):
        engine.add_request(str(index), tokens, params)
        renderers[str(index)] = CompletionRenderer(body, "model", engine.tokenizer)
    while not engine.step():  # reading the prompt is work in proportion to it
        pass
    started = time.process_time()
    while engine.has_unfinished_requests():
        for result in engine.step():
            b"".join(renderers[result.request_id].stream_pieces([result]))
    assert engine.stats.speculation.accepted
    return (time.process_time() - started) * 1e6 / (output * queue)


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(folder, max_position_embeddings=16384)
        for name, others in CASES.items():
            sizes = (BASE[name], 10 * BASE[name])
            runs = [
                [microseconds_per_token(model, **others, **{name: n}) for n in sizes] for _ in "123"
            ]
            small, large = map(min, zip(*runs, strict=True))
            print(f"{name} {sizes[0]} → {sizes[1]}: {small:.0f} → {large:.0f} µs a token")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args()
    main()
