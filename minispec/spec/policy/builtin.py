"""The paper's policies, and every policy's name."""

from minispec.api.errors import ConfigError
from minispec.config.plugins import instantiate, is_plugin
from minispec.config.speculative import DRAFTS, SpeculativeConfig
from minispec.spec.policy.auto import Auto
from minispec.spec.policy.baselines import MineDraft, Pearl
from minispec.spec.policy.plan import Measurements, Plan, Policy


class Ordinary:
    """Wait until every request has its drafts."""

    rejection_sampling = True

    def plan(self, measured: Measurements) -> Plan:
        return Plan("ordinary", measured.num_drafts, True, True)


class Parallel:
    """Go on while the drafter repairs. If it cannot keep up, wait for its continuations."""

    rejection_sampling = True

    def plan(self, measured: Measurements) -> Plan:
        if measured.drafting_is_bottleneck:
            return Plan("conservative", measured.num_drafts, wait_for_continuations=True)
        return Plan("parallel", measured.num_drafts)


class Hybrid:
    """SPECTRE: parallel while the rollback ratio is at most r*, and else ordinary."""

    rejection_sampling = True

    def plan(self, measured: Measurements) -> Plan:
        parallel = measured.rollback_ratio <= measured.critical_ratio
        return (Parallel() if parallel else Ordinary()).plan(measured)


POLICIES: dict[str, type[Policy]] = {
    "auto": Auto,
    "ordinary": Ordinary,
    "parallel": Parallel,
    "hybrid": Hybrid,
    "pearl": Pearl,
    "minedraft": MineDraft,
}


def make_policy(policy: str | Policy) -> Policy:
    if isinstance(policy, str) and is_plugin(policy):
        name, policy = policy, instantiate(policy)
        if not callable(getattr(policy, "plan", None)):
            raise ConfigError(f"{name} has no plan method; a proposer goes in --spec-method")
    if isinstance(policy, str):
        if policy in POLICIES:
            return POLICIES[policy]()
    elif not isinstance(policy, type) and callable(getattr(policy, "plan", None)):
        return policy
    raise ConfigError(
        f"policy must be one of {', '.join(POLICIES)}, module:Class, "
        f"or an object with a plan method, not {policy!r}"
    )


def most_drafts(config: SpeculativeConfig) -> int:
    """`num_speculative_tokens`, or else the policy's own default."""
    default = getattr(make_policy(config.policy), "default_num_drafts", DRAFTS)
    return config.num_speculative_tokens or default
