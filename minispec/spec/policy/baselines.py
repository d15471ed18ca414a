"""Our versions of two other overlap schemes, as policies. docs/architecture.md has the details."""

from minispec.spec.policy.plan import Measurements, Plan

MAX_WINDOW = 16


class Pearl:
    """After PEARL (arXiv 2408.11850): the two models run in lockstep, over windows of equal time.

    After a rejection the target checks only the window's first guess, while the drafter makes the
    rest (pre-verify). Otherwise it checks a whole window while the next is made (post-verify).
    """

    rejection_sampling = True

    def plan(self, measured: Measurements) -> Plan:
        if not measured.plain_s:
            return Plan("measuring", 0)
        ratio = measured.plain_s / measured.draft_s if measured.draft_s else measured.num_drafts + 1
        window = min(max(2, round(ratio)), MAX_WINDOW)
        return Plan("pearl", window - 1, wait_for_continuations=True)


class MineDraft:
    """After MineDraft: one half of the batch is drafted for while the other half is verified."""

    rejection_sampling = True

    def plan(self, measured: Measurements) -> Plan:
        return Plan("minedraft", measured.num_drafts, True, True, continuations=False, halves=True)
