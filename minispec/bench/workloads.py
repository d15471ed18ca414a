"""Turns a data set into the bodies of the requests to send."""

import argparse
import itertools
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from minispec.api.errors import ConfigError
from minispec.api.options import option
from minispec.bench.datasets import Messages, Row, read_rows
from minispec.bench.text import printable
from minispec.cli.flags import Parser, from_flags
from minispec.config.base import Config

if TYPE_CHECKING:
    from minispec.engine.text.tokenizer import Tokenizer

BUILT_IN = (
    "A ferry carries 48 cars a trip and makes 7 trips a day. On Monday a quarter of the places "
    "stayed empty. How many cars did it carry? Work it out step by step.",
    "Write a Python function that returns the n most common words of a text, with a docstring.",
    "Mira saves 15 dollars a week for 12 weeks, then buys 3 books at 14 dollars each. How much "
    "money does she have left?",
    "Explain to a ten-year-old why the moon seems to change its shape.",
    "Write a short, polite email that asks a colleague to move a meeting from Tuesday to Thursday.",
    "What is the difference between a process and a thread?",
    "Give me a simple recipe for vegetable soup.",
    "A tank holds 600 litres. One pipe fills it at 25 litres a minute while another drains 10 "
    "litres a minute. How long does the empty tank take to fill?",
)
RANDOM_INPUT_LEN = 128
BYTES_PER_TOKEN = 4  # about right for English


class Conversation(NamedTuple):
    messages: Messages
    category: str | None


@dataclass(frozen=True)
class Workload(Config):
    """What to ask."""

    dataset: str = option("builtin", "a prompt file, builtin, or random for random tokens")
    num_prompts: int = option(8, "requests in each run; a short file is gone through again", ge=1)
    skip_prompts: int = option(0, "start this far into the file", ge=0)
    few_shot: int = option(0, "put this many solved rows, the file's last, before each", ge=0)
    input_len: int | None = option(None, "cut or pad every prompt to this many tokens", ge=2)
    max_input_len: int | None = option(None, "cut the middle out of a longer prompt", ge=2)
    shared_prefix_len: int = option(0, "of a random prompt's tokens, the same in all", ge=0)
    max_tokens: int = option(128, "most tokens in an answer", ge=1)
    ignore_eos: bool = option(False, "make every answer --max-tokens long")
    temperature: float = option(0.0, "0 is greedy", ge=0)
    top_k: int | None = option(None, "keep this many tokens (default: the server's)", ge=-1)
    top_p: float | None = option(
        None, "keep the likeliest tokens up to this total (default: the server's)", gt=0, le=1
    )
    seed: int = option(0, "for random tokens and arrival times")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shared_prefix_len and self.dataset != "random":
            raise ConfigError(f"--shared-prefix-len is for random prompts, not {self.dataset}")
        if self.shared_prefix_len >= (self.input_len or RANDOM_INPUT_LEN):
            raise ConfigError("--shared-prefix-len is a part of --input-len, and so is less")

    @property
    def needs_tokenizer(self) -> bool:
        return self.dataset == "random" or bool(self.input_len or self.max_input_len)

    def conversations(self) -> list[Conversation]:
        if self.dataset == "random":
            return []
        rows = [Row(t) for t in BUILT_IN] if self.dataset == "builtin" else read_rows(self.dataset)
        rows = [row for row in rows if row.prompt]
        solved = [row for row in rows if row.answer][::-1][: self.few_shot]
        rows = [row for row in rows if row not in solved][self.skip_prompts :]
        if len(solved) < self.few_shot or not rows:
            raise ConfigError(
                f"{self.dataset} has too few rows for --skip-prompts {self.skip_prompts} and "
                f"--few-shot {self.few_shot}, which takes rows that have an answer"
            )
        shots = [
            message
            for row in solved
            for message in (*_messages(row), {"role": "assistant", "content": row.answer or ""})
        ]
        chosen = itertools.islice(itertools.cycle(rows), self.num_prompts)
        return [Conversation(shots + _messages(row), row.category) for row in chosen]

    def bodies(self, tokenizer: "Tokenizer | None", vocab_size: int = 0) -> list[dict[str, Any]]:
        """With a tokenizer, prompts go as token ids, so that every server reads the very same."""
        settings: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        if self.top_k is not None:
            settings["top_k"] = self.top_k
        if self.top_p is not None:
            settings["top_p"] = self.top_p
        if self.ignore_eos:
            settings["ignore_eos"] = True
        if self.dataset == "random":
            return [{"prompt": prompt, **settings} for prompt in self._random_prompts(vocab_size)]
        asked, categories = zip(*self.conversations(), strict=True)
        if tokenizer is None:
            bodies = [{"messages": messages, **settings} for messages in asked]
        else:
            prompts = [_encode(tokenizer, messages) for messages in asked]
            bodies = [{"prompt": prompt, **settings} for prompt in self._fitted(prompts)]
        return [
            body | {"category": category} if category else body
            for body, category in zip(bodies, categories, strict=True)
        ]

    def _random_prompts(self, vocab_size: int) -> list[list[int]]:
        rng, own = random.Random(self.seed), self.input_len or RANDOM_INPUT_LEN
        own -= self.shared_prefix_len
        shared = rng.choices(range(vocab_size), k=self.shared_prefix_len)
        prompts = [shared + rng.choices(range(vocab_size), k=own) for _ in range(self.num_prompts)]
        return self._fitted(prompts)

    def _fitted(self, prompts: list[list[int]]) -> list[list[int]]:
        lengths = [self.input_len or len(prompt) for prompt in prompts]
        return [_fit(prompts, i, min(n, self.max_input_len or n)) for i, n in enumerate(lengths)]


def add_workload_flags(parser: Parser) -> None:
    parser.add_argument(
        "--dataset",
        action="append",
        help="a prompt file, builtin (the default), or random for random tokens. Several may be "
        "given, with commas or by repeating the flag, and each may have flags of its own, as in "
        "gsm8k.jsonl:few-shot=5,chat.json:input-len=4000",
    )
    parser.add_config(Workload, without=["dataset"])


def workloads_from_flags(args: argparse.Namespace) -> dict[str, Workload]:
    """One for each data set, by a short name that tells it from the others."""
    workloads: dict[str, Workload] = {}
    for text in args.dataset or [Workload.dataset]:
        entries = [text] if os.path.exists(text) else [entry.strip() for entry in text.split(",")]
        workloads |= {entry: _workload(entry, args) for entry in entries}
    stems = [Path(workload.dataset).stem for workload in workloads.values()]
    return {
        printable(stem if stems.count(stem) == 1 else entry): workload
        for stem, (entry, workload) in zip(stems, workloads.items(), strict=True)
    }


def _workload(entry: str, args: argparse.Namespace) -> Workload:
    """`entry` is `DATASET:FLAG=VALUE:SWITCH:...`, and its flags replace those of `args`."""
    before_a_flag = r":(?=[\w-]+(?:[=:][^/]*)?$)"
    dataset, *own = [entry] if os.path.exists(entry) else re.split(before_a_flag, entry)
    if not dataset:
        raise ConfigError("--dataset has an empty name in its list")
    parser = Parser()
    parser.add_config(Workload, without=["dataset"])
    shared = argparse.Namespace(**vars(args) | {"dataset": dataset})
    merged, unknown = parser.parse_known_args([f"--{flag}" for flag in own], shared)
    if unknown:
        raise ConfigError(f"--dataset {entry}: {unknown[0]} is no flag that a data set can have")
    return from_flags(Workload, merged)


def _messages(row: Row) -> Messages:
    return (
        [{"role": "user", "content": row.prompt}]
        if isinstance(row.prompt, str)
        else row.prompt or []
    )


def _encode(tokenizer: "Tokenizer", messages: Messages) -> list[int]:
    text = "\n\n".join(message["content"] for message in messages)
    if tokenizer.hf is None:  # on a simulated card, only lengths and shared beginnings matter
        return list(text.encode(errors="replace")[::BYTES_PER_TOKEN])
    if tokenizer.hf.chat_template:
        return tokenizer.encode(tokenizer.render_chat(messages, {}), add_special_tokens=False)
    return tokenizer.encode(text)


def _fit(prompts: list[list[int]], index: int, length: int) -> list[int]:
    """A long prompt loses its middle; a short one gets the prompts after it put in front."""
    prompt = prompts[index]
    if len(prompt) == length:
        return prompt
    if len(prompt) > length:
        return prompt[: length // 2] + prompt[length // 2 - length :]
    filler = itertools.cycle(itertools.chain(*prompts[index + 1 :], *prompts[: index + 1]))
    return [*itertools.islice(filler, length - len(prompt)), *prompt]
