"""The fused kernels, in Triton's interpreter. It truncates to bfloat16, so float16 stands in."""

from types import SimpleNamespace

import pytest
import torch
import triton

from minispec.engine.device import hardware
from minispec.engine.device.hardware import Gpu
from minispec.engine.model import fused, linear, mlp
from minispec.engine.model.linear import Kernels
from tests.spec.heads.support import head_files, record_proposals, save_head, tokens_of, use_head
from tests.support.engines import all_logits, generate, greedy, make_engine, random_prompts
from tests.support.models import MOE, reference, save_model

DTYPES = [torch.float32, torch.float16]


def random(*shape, dtype, seed=0):
    return (3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


def assert_rounds_as(found, exact):
    """In 16 bits, a rounding too many or too few would change about a quarter of the numbers."""
    expected = exact.to(found.dtype)
    torch.testing.assert_close(found, expected, equal_nan=True)
    if found.dtype == torch.float16:
        assert (found.nan_to_num() != expected.nan_to_num()).sum() <= found.numel() / 100


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "size"), [(0, 64), (1, 64), (4, 100), (4, 5120)])
def test_add_and_norm(dtype, tokens, size):
    hidden, weight = random(tokens, size, dtype=dtype), random(size, dtype=dtype, seed=1)
    update = random(size, tokens, dtype=dtype, seed=2).T
    hidden[1:2] *= 1000  # its squares overflow float16
    hidden[2:3] = update[2:3] = 1e-3  # eps matters
    hidden[3:, 5] = torch.nan
    total = (hidden + update).double()
    exact = total / (total.square().mean(1, keepdim=True) + 1e-5).sqrt() * weight
    twin = Kernels(hidden.device, dtype).add_and_norm(weight, 1e-5)(hidden.clone(), update)
    assert_rounds_as(twin, exact)
    assert_rounds_as(fused.add_and_norm(hidden, update, weight, 1e-5), exact)
    torch.testing.assert_close(hidden.double(), total, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "inner"), [(0, 8), (1, 1024), (3, 100), (3, 2500)])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_gate(dtype, tokens, inner):
    gate_up = random(tokens, 2 * inner + 3, dtype=dtype)[:, 3:]
    gate_up[:, :3] = torch.tensor([-200, 200, torch.nan])
    x, up = gate_up.double().chunk(2, 1)
    exact = (x * x.sigmoid()).to(dtype) * up
    assert_rounds_as(mlp.gate(gate_up), exact)
    assert_rounds_as(fused.gate(gate_up), exact)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "active", "dtype"),
    [
        (0, 6, 2, torch.float32),
        (1, 3, 1, torch.float32),
        (23, 6, 2, torch.float32),
        (7, 5, 5, torch.float16),
        (6, 24, 8, torch.float16),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the NaNs
def test_route(monkeypatch, tokens, experts, active, dtype, normalise):
    monkeypatch.setattr(fused, "BLOCK", 16)
    logits = random(tokens, experts, dtype=dtype)
    logits[1:2] = logits[1:2].sign()  # ties
    logits[2:3, 1] = 500  # the others' shares underflow
    logits[3:4] = logits[4:5, 2] = torch.nan
    logits[5:6, 0] = torch.inf
    probs = logits.double().softmax(1)
    best = probs.sort(descending=True).values[:, :active]
    for route in (mlp.route, fused.route):
        shares, order, counts = route(logits, active, normalise)
        assert sorted(order.tolist()) == list(range(tokens * active))
        chosen = torch.arange(experts).repeat_interleave(counts)[order.argsort()].view(-1, active)
        assert all(len(set(row)) == active for row in chosen.tolist())
        torch.testing.assert_close(probs.gather(1, chosen), best, equal_nan=True)
        assert_rounds_as(shares, best / best.sum(1, keepdim=True) if normalise else best)


@pytest.mark.parametrize(
    "options", [{"model_type": "llama", "attention_bias": True, "mlp_bias": True}, MOE], ids=str
)
def test_logits_and_taps_match_transformers(tmp_path, monkeypatch, options):
    monkeypatch.setattr(Kernels, "fused", fused)
    folder, [tokens] = save_model(tmp_path, tokenizer=False, **options), random_prompts([7])
    engine = make_engine(folder)
    engine.runner.watch(SimpleNamespace(hidden_layers=[0, 1], wants_logits=False))
    with torch.inference_mode():
        expected = reference(folder)(torch.tensor([tokens]), output_hidden_states=True)
    torch.testing.assert_close(all_logits(engine, tokens), expected.logits[0], atol=1e-4, rtol=0)
    states = torch.stack(expected.hidden_states[:2], 2)[0]
    torch.testing.assert_close(engine.runner.seen.hidden, states, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_heads_draft_the_same_trees(target, tmp_path, monkeypatch, kind):
    head, found = save_head(tmp_path, *head_files(target, kind)), []
    for module in (None, fused):
        monkeypatch.setattr(Kernels, "fused", module)
        use_head(engine := make_engine(target), head, tree_nodes=4)
        proposals = record_proposals(engine)
        generate(engine, random_prompts([3]), greedy(3))
        found.append([tokens_of(own) for own in proposals.values()])
    assert found[0] and found[0] == found[1]


@pytest.mark.parametrize("lacking", [None, "GPU", "triton", "Ampere", "compiler"])
def test_pytorch_takes_over_where_triton_cannot_run(monkeypatch, caplog, lacking):
    def start():
        if lacking == "compiler":
            raise RuntimeError("Failed to find C compiler")

    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=start))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(linear, "find_spec", lambda name: name != lacking)
    monkeypatch.setattr(hardware, "describe_gpu", lambda _: Gpu(7 if lacking == "Ampere" else 8))
    monkeypatch.setattr(linear, "_runs_triton", linear._runs_triton.__wrapped__)  # not cached
    kernels = Kernels(torch.device("cpu" if lacking == "GPU" else "cuda"), torch.float16)
    assert kernels.fused is (None if lacking else fused)
    assert ("C compiler" in caplog.text) == (lacking == "compiler")
