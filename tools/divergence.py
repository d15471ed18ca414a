"""How far cheaper arithmetic moves a model's predictions from float32's, on GSM8K's solutions.

Every variant is given the same tokens. One model is in memory at a time.
"""

import argparse
import gc
import json
from pathlib import Path

import httpx
import torch

from minispec.config import EngineConfig
from minispec.engine.batch import Batch
from minispec.engine.core import Engine

STEP = 4  # tokens in a pass, as when verifying; with int8 on a CPU they may affect each other
PEER_TOKENS = 1000  # of each distribution; the others count as one token

Text = tuple[list[int], int]  # its tokens, and where the solution starts


def start(model: str, settings: dict) -> Engine:
    return Engine(EngineConfig(model, num_kv_blocks=128, **settings))


def read_texts(engine: Engine, dataset: Path, count: int) -> list[Text]:
    tokenizer, texts = engine.tokenizer, []
    for row in map(json.loads, dataset.read_text().splitlines()[:count]):
        chat = tokenizer.render_chat([{"role": "user", "content": row["question"]}], {})
        prompt, solution = (tokenizer.encode(each, False) for each in (chat, row["answer"]))
        texts.append((prompt + solution, len(prompt)))
    return texts


def predict(engine: Engine, texts: list[Text], step: int) -> torch.Tensor:
    """Log-probabilities, [the solutions' tokens, vocabulary]."""
    logits = []
    for tokens, first in texts:
        bounds = [0, *range(first, len(tokens), step), len(tokens)]
        for begin, end in zip(bounds, bounds[1:], strict=False):
            batch = Batch()
            batch.add(tokens[begin:end], begin, range(128), end - begin if begin else 1)
            logits.append(engine.runner.forward(batch))
    return torch.cat(logits).log_softmax(1).cpu()


def ask_llama(url: str, texts: list[Text]) -> tuple[torch.Tensor, torch.Tensor]:
    """The likeliest tokens after each prefix, and their log-probabilities."""
    rows = []
    for tokens, first in texts:
        for end in range(first, len(tokens) + 1):
            body = {"prompt": tokens[:end], "n_predict": 1, "n_probs": PEER_TOKENS}
            answer = httpx.post(f"{url}/completion", json=body, timeout=600).raise_for_status()
            rows.append(answer.json()["completion_probabilities"][0]["top_logprobs"])
    ids, values = ([[each[key] for each in row] for row in rows] for key in ("id", "logprob"))
    return torch.tensor(ids), torch.tensor(values)


def with_rest(logprobs: torch.Tensor) -> torch.Tensor:
    rest = (1 - logprobs.double().exp().sum(1, True)).clamp_min(1e-6)
    return torch.cat([logprobs, rest.log().float()], 1).log_softmax(1)


def report(name: str, exact: torch.Tensor, found: torch.Tensor, same: torch.Tensor) -> None:
    divergence = (exact.exp() * (exact - found)).sum(1).mean()
    equal = f"{same.float().mean():.1%} of {len(same)} first choices equal"
    print(f"{name}: KL {divergence:.5f} nats, {equal}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "variants", nargs="+", help="an engine's settings as JSON, or a llama-server's URL"
    )
    parser.add_argument("--dataset", type=Path, required=True, help="GSM8K, as JSON lines")
    parser.add_argument("--problems", type=int, default=20)
    args = parser.parse_args()
    engine = start(args.model, {"dtype": "float32"})
    texts = read_texts(engine, args.dataset, args.problems)
    exact = predict(engine, texts, 512)
    del engine
    gc.collect()
    for variant in args.variants:
        if variant.startswith("http"):
            ids, found = ask_llama(variant, texts)
            report(
                variant,
                with_rest(exact.gather(1, ids)),
                with_rest(found),
                ids[:, 0] == exact.argmax(1),
            )
        else:
            found = predict(start(args.model, json.loads(variant)), texts, STEP)
            gc.collect()
            report(variant, exact, found, found.argmax(1) == exact.argmax(1))


if __name__ == "__main__":
    main()
