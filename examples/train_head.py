"""Train a small EAGLE-3 head on a model's own answers, and measure it on questions it has not seen.

python examples/train_head.py TARGET QUESTIONS.jsonl FOLDER

Each line of the file has a `question`, as GSM8K's do. For real heads, use SpecForge or speculators.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig

from minispec import LLM, Proposer, SamplingParams

DRAFTS, HEAD_DIM, ROPE_THETA, EPS = 3, 64, 10_000.0, 1e-5


class Collector(Proposer):
    """Keeps each position's embedding and states, and the likeliest tokens after it."""

    wants_logits = True

    def __init__(self, taps):
        self.hidden_layers = [0, *taps]
        self.rows = defaultdict(dict)  # by request and position, as a preempted one comes again

    def observe(self, step):
        for request, rows in step.states.items():
            fields = rows.hidden.float(), *rows.logits.softmax(1).topk(16)
            by_row = zip(*(field.cpu() for field in fields), strict=True)
            self.rows[request].update(zip(rows.positions, by_row, strict=True))


def collect(target, chats, params, taps, samples):
    """For each answer: the row that drafts first, and its rows' states, chances and token ids."""
    with LLM(target, collector := Collector(taps), enable_prefix_caching=False) as llm:
        llm.chat(chats, params)
        # A head soon learns one answer to each question by heart, so it gets sampled ones too.
        for _ in range(samples):
            llm.chat(chats, SamplingParams(temperature=0.8, max_tokens=params.max_tokens))
    return [
        (request.sampler.prompt_len - 1, *map(torch.stack, zip(*rows.values(), strict=True)))
        for request, rows in collector.rows.items()
        if len(rows) >= request.sampler.prompt_len + DRAFTS
    ]


def rotate(x, first):
    """RoPE on [heads, rows, dim], from position `first` on."""
    frequencies = ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = torch.arange(first, first + x.shape[1])[:, None] * frequencies
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def linears(**sizes):
    return nn.ModuleDict({f"{name}_proj": nn.Linear(*sizes[name], bias=False) for name in sizes})


class Head(nn.Module):
    """Its parameters have the names of EAGLE-3's checkpoints."""

    def __init__(self, size, taps, token_ids, heads=8):
        super().__init__()
        self.register_buffer("d2t", token_ids - torch.arange(len(token_ids)))
        self.fc_norm = nn.ModuleList(nn.RMSNorm(size, EPS) for _ in taps)
        self.fc = nn.Linear(len(taps) * size, size, bias=False)
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self.midlayer = nn.ModuleDict({name: nn.RMSNorm(size, EPS) for name in norms})
        qkv, inner = (2 * size, heads * HEAD_DIM), 2 * size
        self.midlayer["self_attn"] = linears(q=qkv, k=qkv, v=qkv, o=(heads * HEAD_DIM, size))
        self.midlayer["mlp"] = linears(gate=(size, inner), up=(size, inner), down=(inner, size))
        self.norm = nn.RMSNorm(size, EPS)
        self.lm_head = nn.Linear(size, len(token_ids), bias=False)
        self.config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "hidden_size": size,
            "intermediate_size": inner,
            "num_attention_heads": heads,
            "head_dim": HEAD_DIM,
            "rope_theta": ROPE_THETA,
            "rms_norm_eps": EPS,
            "draft_vocab_size": len(token_ids),
            "eagle_aux_hidden_state_layer_ids": taps,
            "fc_norm": True,
        }

    def forward(self, states, first):
        """Yields each draft's logits, for the rows from `first` on that have `DRAFTS` after them.

        A row takes its state and the next token. A later draft takes the earlier one's output, and
        attends to the context and to its own chain, as it will in the engine.
        """
        layer, (attention, mlp) = self.midlayer, (self.midlayer.self_attn, self.midlayer.mlp)
        end, embedded = len(states) - DRAFTS, layer.input_layernorm(states[:, 0])
        taps = [norm(states[:end, tap]) for tap, norm in enumerate(self.fc_norm, 1)]
        hidden, start, keys, values = self.fc(torch.cat(taps, 1)), 0, [], []
        visible = torch.arange(end) <= torch.arange(first, end)[:, None]
        for draft in range(DRAFTS):
            tokens = embedded[start + draft + 1 : end + draft + 1]
            x = torch.cat([tokens, layer.hidden_norm(hidden)], 1)
            q, k, v = (
                attention[f"{name}_proj"](rows).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
                for name, rows in zip("qkv", (x[first - start :], x, x), strict=True)
            )
            keys, values = [*keys, rotate(k, start + draft)], [*values, v]
            attended = F.scaled_dot_product_attention(
                rotate(q, first + draft), torch.cat(keys, 1), torch.cat(values, 1), visible
            )
            hidden = hidden[first - start :] + attention.o_proj(attended.transpose(0, 1).flatten(1))
            x = layer.post_attention_layernorm(hidden)
            hidden = hidden + mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
            yield self.lm_head(self.norm(hidden))
            start, visible = first, torch.cat([visible, torch.eye(end - first, dtype=bool)], 1)


def train(answers, taps, vocab_size, epochs):
    """The head learns the target's chances of the 2,048 most frequent tokens."""
    mass = torch.zeros(vocab_size)
    for first, _, chances, ids in answers:
        mass.index_add_(0, ids[first:].flatten(), chances[first:].flatten())
    token_ids = mass.topk(min(2048, vocab_size)).indices.sort().values
    column = torch.full((vocab_size,), -1).index_put((token_ids,), torch.arange(len(token_ids)))
    head = Head(answers[0][1].shape[-1], taps, token_ids)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.5e-3, epochs * len(answers), pct_start=0.1, anneal_strategy="linear"
    )
    for epoch in range(epochs):
        total = 0.0
        for first, states, chances, ids in random.sample(answers, len(answers)):
            loss = 0.0
            for draft, logits in enumerate(head(F.dropout(states, 0.1), first)):
                rows = slice(first + draft + 1, first + draft + 1 + len(logits))
                columns = column[ids[rows]]
                logprobs = logits.log_softmax(1).gather(1, columns.clamp(min=0))
                loss -= 0.8**draft * (logprobs * chances[rows] * (columns >= 0)).sum(1).mean()
            loss.backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            rate.step()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / len(answers):.2f}", flush=True)
    head.config["vocab_size"] = vocab_size
    return head


def tokens_per_pass(target, folder, chats, params):
    drafts = {"model": str(folder), "policy": "ordinary", "num_speculative_tokens": DRAFTS}
    with LLM(target, drafts) as llm:
        results = llm.chat(chats, params)
    tokens = sum(len(result.outputs[0].token_ids) - 1 for result in results)  # after the prompt's
    return tokens / (tokens - sum(result.speculation.accepted for result in results))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("questions", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held-out", type=int, default=40, help="the file's first questions")
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--samples", type=int, default=2, help="answers beside the greedy one")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args(argv)
    random.seed(0)
    torch.manual_seed(0)
    lines = map(json.loads, args.questions.read_text().splitlines())
    chats = [[{"role": "user", "content": line["question"]}] for line in lines]
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
    config = AutoConfig.from_pretrained(args.target)
    taps = [(config.num_hidden_layers - 1) * quarters // 4 for quarters in (2, 3, 4)]
    args.folder.mkdir(parents=True, exist_ok=True)

    answers = collect(args.target, chats[args.held_out :], params, taps, args.samples)
    head = train(answers, taps, config.vocab_size, args.epochs)
    save_file(head.state_dict(), args.folder / "model.safetensors")
    (args.folder / "config.json").write_text(json.dumps(head.config, indent=2))
    gain = tokens_per_pass(args.target, args.folder, chats[: args.held_out], params)
    print(f"{gain:.2f} tokens a pass with {DRAFTS} drafts")
    return head, answers


if __name__ == "__main__":
    main()
