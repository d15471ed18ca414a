"""Where a head's sliding window ends. `tests/long/head_parity.py` compares whole logits."""

import pytest

from tests.spec.heads.support import head_files, record_proposals, save_head, use_head
from tests.support.engines import greedy, make_engine, random_prompts

LENGTH, WINDOW = 20, 6
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": WINDOW}
EAGLE = {"speculators_model_type": "eagle3", "norm_before_residual": False, "model_type": "llama"}


@pytest.mark.parametrize(
    ("kind", "fields", "farthest"),
    [
        ("eagle3", {}, WINDOW),
        ("eagle3", EAGLE, WINDOW),
        ("dflash", {}, WINDOW - 2),  # the anchor and the first mask are in that one's window
        ("dflash", {"speculators_model_type": "dflash"}, WINDOW),
        ("dspark", {}, WINDOW - 1),
    ],
)
def test_drafts_depend_on_the_window_and_nothing_before_it(
    target, tmp_path, kind, fields, farthest
):
    """The head reads the target's embeddings, so a token changes only the state at its place."""
    config, tensors = head_files(target, kind)
    engine = make_engine(target)
    use_head(engine, save_head(tmp_path, config | SLIDING | fields, tensors))

    def confidences(changed):
        [prompt], proposals = random_prompts([LENGTH]), record_proposals(engine)
        prompt[changed] = 1
        engine.add_request("0", prompt, greedy(9, logit_bias={7: 100}))
        engine.step()
        engine.step()
        engine.abort("0")
        return pytest.approx([draft.confidence for draft in proposals["0"][0]], rel=1e-5)

    usual = confidences(0).expected
    assert usual == confidences(-farthest - 1) and usual != confidences(-farthest)
