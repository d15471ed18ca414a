"""What the release made public is still where it was."""

import pkgutil

import pytest

import minispec

EXPORTS = (
    "LLM CheckpointError CompletionOutput ConfigError Draft Measurements MinispecError Plan "
    "Proposer RequestError RequestOutput SamplingParams"
)
RELEASED = {
    "minispec": EXPORTS,
    "minispec.spec.plan": "Measurements Plan Policy",
    "minispec.spec.policy": "Ordinary Parallel Hybrid POLICIES make_policy",
    "minispec.spec.auto": "Auto Offer Schedule",
    "minispec.spec.baselines": "Pearl MineDraft",
    "minispec.config": "Config EngineConfig SpeculativeConfig DrafterConfig ServerConfig",
    "minispec.config:SpeculativeConfig": "from_dict num_drafts drafting drafter",
    "minispec.engine.core:Engine": (
        "use close add_request add_checked abort has_unfinished_requests step compute"
    ),
}


@pytest.mark.parametrize("owner", RELEASED)
def test_released_names_are_still_there(owner):
    found = pkgutil.resolve_name(owner)
    assert [name for name in RELEASED[owner].split() if not hasattr(found, name)] == []


def test_a_star_import_still_gives_the_released_exports():
    assert set(EXPORTS.split()) <= set(minispec.__all__)
