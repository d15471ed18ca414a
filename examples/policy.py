"""A new policy: draft further while drafts are being accepted, and less far while they are not.

python examples/policy.py [TARGET DRAFTER]
"""

import sys

from minispec import LLM, Measurements, Plan, SamplingParams

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]


class FollowAcceptance:
    def plan(self, measured: Measurements) -> Plan:
        drafts = min(7, round(measured.accepted_length))
        worth_waiting = measured.rollback_ratio > measured.critical_ratio
        return Plan("follow", drafts, wait_for_repairs=worth_waiting, wait_for_continuations=True)


target, drafter = sys.argv[1:] or MODELS
config = {"method": "remote", "model": drafter, "policy": FollowAcceptance()}
with LLM(target, speculative_config=config) as llm:
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    [result] = llm.generate("The planets of the solar system are", params)
print(result.outputs[0].text)
print(result.speculation)
