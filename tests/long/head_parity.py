"""Compare the heads' logits with their authors' packages, on random weights that those save.

    pip install --no-deps --target /tmp/references dflash==0.1.0 specforge==0.2.0 \
        speculators==0.9.0 loguru hs-connectors datasets pyarrow pandas dill multiprocess xxhash \
        python-dateutil six pytz pydantic-settings python-dotenv
    TORCHDYNAMO_DISABLE=1 PYTHONPATH=/tmp/references python -m tests.long.head_parity

Ours come from a round of the whole engine. The reference gets the states of `transformers`, and
our drafts as the tokens before each further one.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from dflash import model as z_lab
from specforge.modeling.draft import dspark as specforge_dspark
from specforge.modeling.draft import llama3_eagle as specforge_eagle
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models import dflash, dspark, eagle3
from speculators.proposals.greedy import GreedyTokenProposalConfig

from minispec.spec.heads import block, eagle
from tests.spec.heads.support import record_proposals, use_head
from tests.support.engines import greedy, make_engine, random_prompts

HIDDEN, LAYERS, VOCAB, REDUCED, BLOCK, MASK = 256, 12, 2048, 768, 8, 2047
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 640,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "max_position_embeddings": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50_000.0},
}
[TOKENS] = random_prompts([151], vocab=VOCAB)  # the last is the anchor
LENGTH = len(TOKENS) - 1
TOLERANCE = 1e-3


def randomised(model):
    for name, weight in model.named_parameters():
        spread = 1 if "embed" in name or "w1" in name else weight.shape[-1] ** -0.5
        noise = torch.randn(weight.shape)
        weight.data = 1 + 0.2 * noise if "norm" in name else spread * noise
    if getattr(model, "d2t", None) is not None:
        kept = torch.randperm(VOCAB)[: len(model.d2t)].sort().values
        model.d2t.copy_(kept - torch.arange(len(kept)))
    return model.eval()


class Bench:
    """One target, in `transformers` and in our engine."""

    def __init__(self, folder):
        config = transformers.Qwen3Config(num_hidden_layers=LAYERS, **SIZES)
        self.target = randomised(transformers.Qwen3ForCausalLM(config))
        self.target.save_pretrained(folder / "target")
        self.engine = make_engine(str(folder / "target"), block_size=16)
        self.folder = folder
        self.states = self.target(torch.tensor([TOKENS[:-1]]), output_hidden_states=True)

    def features(self, layers, padding=0):
        joined = torch.cat([self.states.hidden_states[layer] for layer in layers], -1)
        return torch.nn.functional.pad(joined, (0, 0, 0, padding))

    def ours(self, head, count, edit=lambda config: config):
        """The drafts of one round with this head, and their logits."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        head.save_pretrained(folder)
        config = folder / "config.json"
        config.write_text(json.dumps(edit(json.loads(config.read_text()))))
        use_head(self.engine, folder, num_speculative_tokens=count)
        proposals = record_proposals(self.engine)
        self.engine.add_request("0", TOKENS[:-1], greedy(20, logit_bias={TOKENS[-1]: 100}))
        with (
            mock.patch.object(block, "rank", wraps=block.rank) as of_block,
            mock.patch.object(eagle, "rank", wraps=eagle.rank) as of_eagle,
        ):
            self.engine.step()
            self.engine.step()
        self.engine.abort("0")
        calls = of_block.call_args_list + of_eagle.call_args_list
        return proposals["0"][0], torch.cat([call.args[0][0] for call in calls])

    def block_hidden(self, head, scale=1.0):
        """For the classes of z-lab and SpecForge."""
        tokens = torch.tensor([[TOKENS[-1], *[MASK] * (BLOCK - 1)]])
        return head(
            position_ids=torch.arange(LENGTH + BLOCK)[None],
            noise_embedding=self.target.model.embed_tokens(tokens) * scale,
            target_hidden=self.features([layer + 1 for layer in head.target_layer_ids]),
        )


def sliding(types, size):
    """A letter for each layer: s slides, and f does not."""
    kinds = [{"s": "sliding_attention", "f": "full_attention"}[letter] for letter in types]
    return {"layer_types": kinds, "sliding_window": size, "use_sliding_window": True}


def block_config(layers, own, **fields):
    own = {"mask_token_id": MASK, **own}
    fields |= {"num_target_layers": LAYERS, "block_size": BLOCK, "dflash_config": own}
    return transformers.Qwen3Config(num_hidden_layers=layers, **SIZES, **fields)


def of_z_lab(bench, layers=3, causal_as=None, is_causal=None, window=None, **own):
    """`causal_as` moves the reference's flag to where others write it."""

    def edit(config):
        if causal_as:
            config["dflash_config"][causal_as] = config.pop("is_causal")
        return config

    fields = sliding(*window) if window else {}
    if causal_as or is_causal is not None:
        fields["is_causal"] = is_causal is not False
    head = randomised(z_lab.DFlashDraftModel(block_config(layers, own, **fields)))
    hidden = bench.block_hidden(head, own.get("input_embedding_scale", 1))
    return [
        (
            bench.ours(head, BLOCK - 1, edit)[1],
            head.compute_logits(hidden, bench.target.lm_head)[0, 1:],
        )
    ]


def of_specforge_dspark(bench, **own):
    own = {"markov_rank": 32, "enable_confidence_head": True, "target_layer_ids": [0, 4, 9], **own}
    head = randomised(specforge_dspark.DSparkDraftModel(block_config(2, own)))
    drafts, logits = bench.ours(head, BLOCK)
    previous = torch.tensor([[TOKENS[-1], *[draft.token for draft in drafts[:-1]]]])
    hidden = bench.block_hidden(head)
    base = bench.target.lm_head(hidden)
    theirs = head.apply_logits_head(base, prev_token_ids=previous, hidden_states=hidden)
    confidences = head.predict_confidence(hidden, prev_token_ids=previous).sigmoid()
    return [(logits, theirs[0]), (torch.tensor([d.confidence for d in drafts]), confidences[0])]


def of_specforge_eagle(bench, taps=(2, 6, 9), **fields):
    """Its forward pass gives the first draft only."""
    fields = SIZES | {"draft_vocab_size": REDUCED, "num_hidden_layers": 1} | fields
    head = randomised(specforge_eagle.LlamaForCausalLMEagle3(transformers.LlamaConfig(**fields)))
    with mock.patch.object(specforge_eagle, "print_with_rank"):
        hidden = head(bench.features(taps), head.embed_tokens(torch.tensor([TOKENS[1:]])))
    return [(bench.ours(head, 1)[1], head.lm_head(hidden)[0, -1:])]


def in_speculators_format(
    bench, config_class, model_class, model_type, layers, window=None, **fields
):
    sizes = SIZES | (sliding(*window) if window else {})
    layer = transformers.AutoConfig.for_model(model_type, num_hidden_layers=layers, **sizes)
    layer._attn_implementation = "eager"
    about = SpeculatorsConfig(
        algorithm=config_class.model_fields["speculators_model_type"].default,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(
            name_or_path=bench.engine.config.model, architectures=["Qwen3ForCausalLM"]
        ),
    )
    config = config_class(transformer_layer_config=layer, speculators_config=about, **fields)
    return randomised(model_class(config))


def of_speculators_eagle(bench, model_type="llama", count=5, **fields):
    classes = eagle3.Eagle3SpeculatorConfig, eagle3.Eagle3DraftModel
    head = in_speculators_format(bench, *classes, model_type, 1, draft_vocab_size=REDUCED, **fields)
    drafts, logits = bench.ours(head, count)
    tokens, theirs = torch.tensor([TOKENS[1:] + [draft.token for draft in drafts]]), []
    head.lm_head.register_forward_hook(lambda _, __, out: theirs.append(out[0, LENGTH - 1]))
    features = bench.features(head.target_layer_ids or (2, 6, 9), count)
    head(features, tokens, torch.zeros_like(tokens), ttt_steps=count)
    return [(logits, torch.stack(theirs))]


def of_speculators_block(bench, kind, **fields):
    """Its forward pass is for training, so its logits are taken from its call for the loss."""
    module, classes = dflash.core, (dflash.DFlashSpeculatorConfig, dflash.DFlashDraftModel)
    if kind == "dspark":
        module, classes = dspark.core, (dspark.DSparkSpeculatorConfig, dspark.DSparkDraftModel)
    fields = {"draft_vocab_size": REDUCED, "aux_hidden_state_layer_ids": [1, 5, 11], **fields}
    head = in_speculators_format(
        bench, *classes, "qwen3", 2, block_size=BLOCK, mask_token_id=MASK, **fields
    )
    head.embed_tokens.weight.data = bench.target.model.embed_tokens.weight  # neither is saved
    if not head.use_draft_vocab:
        head.lm_head.weight.data = bench.target.lm_head.weight
    first = 0 if head.config.sample_from_anchor else 1
    drafts, logits = bench.ours(head, BLOCK - first)
    tokens = torch.tensor([TOKENS + [draft.token for draft in drafts] + [0] * BLOCK])
    features = bench.features(head.target_layer_ids, tokens.shape[1] - LENGTH)
    anchor = torch.arange(tokens.shape[1])[None] == LENGTH
    with mock.patch.object(module, "compute_metrics", return_value=(None, None)) as loss:
        head(
            features,
            tokens,
            anchor,
            features[..., :HIDDEN],
            torch.zeros_like(tokens),
            max_anchors=1,
        )
    pairs = [(logits, loss.call_args.args[0][0, first:])]
    if kind == "dspark":
        confidences = torch.tensor([draft.confidence for draft in drafts])
        pairs.append((confidences, loss.call_args.args[2][0, first:].sigmoid()))
    return pairs


CASES = [
    (of_z_lab, {"target_layer_ids": [0, 3, 5, 10]}),
    (of_z_lab, {}),
    (of_z_lab, {"layers": 1}),
    (of_z_lab, {"is_causal": True}),
    (of_z_lab, {"causal_as": "causal_head"}),
    (of_z_lab, {"causal_as": "causal"}),
    (of_z_lab, {"input_embedding_scale": 3, "output_multiplier": 2, "final_logit_softcapping": 4}),
    (of_specforge_dspark, {"confidence_head_with_markov": True}),
    (of_specforge_dspark, {"markov_head_type": "gated"}),
    (of_specforge_dspark, {"markov_head_type": "rnn", "confidence_head_with_markov": True}),
    (of_specforge_dspark, {"markov_rank": 0}),
    (of_specforge_eagle, {}),
    (of_specforge_eagle, {"fc_norm": True, "hidden_size": 128, "target_hidden_size": HIDDEN}),
    (
        of_specforge_eagle,
        {"taps": (2, 5, 8), "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 4, 7]}},
    ),
    (of_speculators_eagle, {"norm_before_residual": True}),
    (of_speculators_eagle, {"model_type": "qwen3", "norm_before_fc": True}),
    (
        of_speculators_eagle,
        {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, 3, 7, 11]},
    ),
    (of_speculators_block, {"kind": "dflash"}),
    (
        of_speculators_block,
        {"kind": "dflash", "draft_vocab_size": VOCAB, "sample_from_anchor": True},
    ),
    (of_speculators_block, {"kind": "dspark", "markov_head_type": "rnn"}),
    (
        of_speculators_block,
        {"kind": "dspark", "markov_head_type": "gated", "sample_from_anchor": False},
    ),
    (of_z_lab, {"window": ("sfs", 40)}),
    (of_z_lab, {"window": ("ssf", 5), "is_causal": False}),
    (of_speculators_eagle, {"window": ("s", 40)}),
    (of_speculators_eagle, {"model_type": "qwen3", "window": ("s", 3)}),
    (of_speculators_block, {"kind": "dflash", "window": ("ss", 40)}),
    (of_speculators_block, {"kind": "dflash", "window": ("fs", 5)}),
    (of_speculators_block, {"kind": "dspark", "window": ("ss", 40)}),
    (
        of_speculators_block,
        {"kind": "dspark", "window": ("sf", 40), "sliding_window_non_causal": True},
    ),
]


@torch.no_grad()
def main():
    torch.manual_seed(0)
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for compare, fields in CASES:
            pairs = compare(bench, **fields)
            assert all(ours.shape == theirs.shape for ours, theirs in pairs)
            errors.append(float(torch.stack([(a - b).abs().max() for a, b in pairs]).max()))
            print(f"{errors[-1]:.1e}  {compare.__name__.removeprefix('of_')} {fields}", flush=True)
    sys.exit(not all(error < TOLERANCE for error in errors))


if __name__ == "__main__":
    main()
