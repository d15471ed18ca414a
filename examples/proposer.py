"""A new proposer: guess what last followed the newest token, in any request so far.

python examples/proposer.py [TARGET]
"""

import sys

from minispec import LLM, Draft, Proposer, SamplingParams


class Bigrams(Proposer):
    def __init__(self):
        self.follows = {}

    def propose(self, requests):
        for request in requests:
            recent = request.tokens[-8:]
            self.follows.update(zip(recent, recent[1:], strict=False))
            token = recent[-1]
            while token in self.follows and len(request.proposal) < 3:
                token = self.follows[token]
                request.proposal.append(Draft(token))


[target] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
with LLM(target, speculative_config=Bigrams()) as llm:
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    [result] = llm.generate("The planets of the solar system are", params)
print(result.outputs[0].text)
print(result.speculation)
