"""The whole engine against `transformers`, on a tiny random checkpoint of each architecture."""

import tempfile
from pathlib import Path
from unittest import mock

import torch

from minispec import LLM, Draft, Proposer
from minispec.engine import flight
from minispec.engine.core import Engine
from minispec.engine.model.linear import Kernels
from minispec.engine.runner.runner import Runner
from minispec.engine.runner.timing import PassCosts
from tests.support.engines import all_logits, greedy, random_prompts, token_ids
from tests.support.models import MOE, VOCAB, reference_greedy, reference_logits, save_model
from tests.support.quantized import DENSE, EXPERTS, save_quantized
from tools.gpu_stages import heads
from tools.gpu_stages.stage import Stage, run_jobs

# All have the same heads, so that they share their compiled kernels.
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": {"model_type": "llama"},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "qwen3_moe": MOE,
}
QUANTIZED = {"awq": EXPERTS, "fp8-block": DENSE, "ct-w8a8": DENSE, "gptq-8-shuffled": DENSE}
TOP_K = 5


class Trees(Proposer):
    """Hides a known continuation among wrong siblings, so that its KV must move into line."""

    def __init__(self, sequences: list[list[int]]) -> None:
        self.sequences = sequences

    def propose(self, requests) -> None:
        for index, request in enumerate(requests):
            done = len(request.tokens)
            known = [each for each in self.sequences if each[:done] == request.tokens]
            ahead = known[0][done : done + 3] if known else [7, 8]
            parent, request.proposal = -1, []
            for token in ahead:
                if index != 1:  # one chain among the trees
                    request.proposal.append(Draft((token + 1) % VOCAB, parent=parent))
                request.proposal.append(Draft(token, parent=parent))
                parent = len(request.proposal) - 1


class Parity:
    def __init__(self, stage: Stage, name: str, model: str, twin: str | None = None) -> None:
        """`transformers` runs the float `twin` of a quantized model."""
        self.stage, self.name, self.model = stage, name, model
        self.count = 40 if stage.on_gpu else 4
        self.prompts = random_prompts([5, 40, 300, 17, 700] if stage.on_gpu else [3, 5])
        self.expected = [reference_greedy(twin or model, each, self.count) for each in self.prompts]
        self.sequences = [p + ids for p, ids in zip(self.prompts, self.expected, strict=True)]

    def llm(self, speculative=None, **options) -> LLM:
        settings = {"dtype": "float32", "num_kv_blocks": 256, "attention_backend": "triton"}
        return LLM(self.model, speculative, device=self.stage.device.type, **settings | options)

    def greedy_tokens(self, label: str, speculative=None, **options) -> None:
        check = f"{self.name}, {label}"
        with self.stage.attempt(check), self.llm(speculative, **options) as llm:
            results = llm.generate(self.prompts, greedy(self.count), use_tqdm=False)
            accepted = sum(result.speculation.accepted for result in results)
            same = sum(a == b for a, b in zip(token_ids(results), self.expected, strict=True))
            graphs = "graphs" if llm.engine.runner.graphs else "no graphs"
            result = f"{same} of {len(results)} outputs equal, {accepted} drafts accepted, {graphs}"
            drafted = accepted > 0 or not speculative
            self.stage.require(check, same == len(results) and drafted, result)

    def launched_ahead(self, label: str, speculative=None) -> None:
        """Steps that the device feeds with tokens which the host has not read. A CPU plays along.

        A wrong token in a drafter's chain changes no output, so its drafts must all be accepted.
        """
        check = f"{self.name}, {label}"
        with (
            self.stage.attempt(check),
            mock.patch.object(Runner, "asynchronous", True),
            mock.patch.object(Engine, "pass_costs", PassCosts({}, 0.0)),  # too large to interpret
            mock.patch.object(flight, "feed", wraps=flight.feed) as feed,
            self.llm(speculative) as llm,
        ):
            # The requests end at different steps, so the rows of the others move.
            counts = [self.count - index for index in range(len(self.prompts))]
            results = llm.generate(self.prompts, list(map(greedy, counts)), use_tqdm=False)
            expected = [ids[:count] for ids, count in zip(self.expected, counts, strict=True)]
            same, drafts = token_ids(results) == expected, llm.engine.stats.speculation
            graphs = bool(llm.engine.runner.graphs)
            # Before Hopper, experts have no graphs.
            needs_graphs = self.stage.on_gpu and not llm.engine.runner.arch.expert_layers
            self.stage.require(
                check,
                same
                and feed.called
                and drafts.accepted == drafts.drafted
                and graphs >= needs_graphs,
                f"outputs {'equal' if same else 'differ'}, {feed.call_count} steps ahead, "
                f"{drafts.accepted} of {drafts.drafted} drafts accepted, "
                f"{'graphs' if graphs else 'no graphs'}",
            )

    def sampled_tokens(self) -> None:
        """Seeded requests must not notice the drafts, and no request may leave the top k."""
        check = f"{self.name}, sampled and seeded"
        settings = {"temperature": 1.5, "top_k": TOP_K, "top_p": 0.95}
        seeded = greedy(self.count, seed=1, **settings)
        with self.stage.attempt(check):
            with self.llm() as llm:
                plain = token_ids(llm.generate(self.prompts, seeded, use_tqdm=False))
            trees = Trees([p + ids for p, ids in zip(self.prompts, plain, strict=True)])
            params = [seeded] * len(plain) + [greedy(self.count, **settings)] * len(plain)
            with self.llm(trees) as llm:
                outputs = token_ids(llm.generate(self.prompts * 2, params, use_tqdm=False))
            ranks = self._ranks(self.prompts * 2, outputs)
            same = outputs[: len(plain)] == plain
            result = f"seeded outputs {'equal' if same else 'differ'}, worst rank {ranks.max() + 1}"
            self.stage.require(check, same and 0 < ranks.max() < TOP_K, result)

    def bfloat16(self) -> None:
        """Rounding may break a near tie, so each token is judged on its own context."""
        check = f"{self.name}, bfloat16 with trees"
        with self.stage.attempt(check), self.llm(Trees(self.sequences), dtype="auto") as llm:
            results = llm.generate(self.prompts, greedy(self.count), use_tqdm=False)
            share = (self._ranks(self.prompts, token_ids(results)) == 0).float().mean()
            graphs = "graphs" if llm.engine.runner.graphs else "no graphs"
            result = f"{share:.0%} of tokens are float32's first choice, {graphs}"
            self.stage.require(check, share >= 0.85, result)

    def fp8_cache(self) -> None:
        """PyTorch's own conversion is the reference. A number near a tie may round either way."""
        check, logits = f"{self.name}, FP8 cache", []
        with self.stage.attempt(check):
            for dtype, backend in (("auto", "sdpa"), ("fp8", "sdpa"), ("fp8", "triton")):
                with self.llm(kv_cache_dtype=dtype, attention_backend=backend) as llm:
                    logits.append(all_logits(llm.engine, self.sequences[-1]))
            rounding, error = ((logits[1] - logits[other]).abs().mean() for other in (0, 2))
            result = f"logits differ from sdpa's by {error:.1e}, and FP8 moves them {rounding:.1e}"
            self.stage.require(check, error < rounding / 10, result)

    def _ranks(self, prompts: list[list[int]], outputs: list[list[int]]) -> torch.Tensor:
        """For each output token, how many tokens `transformers` prefers to it."""
        ranks = []
        for prompt, output in zip(prompts, outputs, strict=True):
            logits = reference_logits(self.model, prompt + output)[len(prompt) - 1 : -1]
            ranks.append((logits > logits.gather(1, torch.tensor(output)[:, None])).sum(1))
        return torch.cat(ranks)


def check_quantized(stage: Stage, folder: Path) -> None:
    with mock.patch.object(Kernels, "keeps_quantized", True):  # as on a GPU
        for name, options in list(QUANTIZED.items())[: None if stage.on_gpu else 1]:
            parity = Parity(stage, name, *save_quantized(folder / name, name, options))
            parity.greedy_tokens("trees", Trees(parity.sequences))
        parity.fp8_cache()


def check(stage: Stage, name: str) -> None:
    torch.set_num_threads(1)
    if name == "heads":
        heads.compare(stage)
        return
    with tempfile.TemporaryDirectory() as folder:
        if name == "quantized":
            check_quantized(stage, Path(folder))
            return
        options = {"tokenizer": False, **SIZES, **ARCHITECTURES[name]}
        parity = Parity(stage, name, save_model(Path(folder, "target"), **options))
        parity.greedy_tokens("trees", Trees(parity.sequences))
        if not stage.on_gpu and name != "qwen3":  # the rest is slow in the interpreter
            return
        similar = save_model(Path(folder, "drafter"), noise=0.02, **options)
        drafter = {"model": similar, "num_kv_blocks": 256}
        remote = {"method": "remote", "policy": "hybrid", "draft_timeout_ms": 60_000}
        parity.greedy_tokens("local drafter", drafter | {"policy": "ordinary"})
        parity.greedy_tokens("remote drafter", drafter | remote)
        parity.launched_ahead("plain, ahead")
        parity.launched_ahead(
            "chain, ahead", drafter | {"model": parity.model, "policy": "ordinary"}
        )
        parity.sampled_tokens()
        parity.greedy_tokens("sdpa", Trees(parity.sequences), attention_backend="sdpa")
        if stage.on_gpu:
            parity.greedy_tokens("plain, in chunks", max_num_batched_tokens=200)
            parity.greedy_tokens("eager", Trees(parity.sequences), enforce_eager=True)
            parity.bfloat16()
        if stage.on_gpu and torch.cuda.device_count() > 1:
            parity.greedy_tokens("two ranks", Trees(parity.sequences), tensor_parallel_size=2)


if __name__ == "__main__":
    run_jobs(check)
