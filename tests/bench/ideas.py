"""What a researcher's own file might hold."""

from minispec import Draft, Plan, Proposer


class TwoDrafts:
    def plan(self, measured):
        return Plan("two", 2, wait_for_repairs=True, wait_for_continuations=True)


class RightRightWrong(Proposer):
    """A simulated device always says 10."""

    def propose(self, requests):
        for request in requests:
            request.proposal = [Draft(10), Draft(10), Draft(11)]


class Divides:
    def plan(self, measured):
        return Plan("divides", 1 // 0)


class Forgets(Proposer):
    def propose(self, requests):
        for request in requests:
            request.proposal = {}["missing"]


class Picky:
    def __init__(self, threshold):
        self.threshold = threshold

    def plan(self, measured):
        return Plan("picky", 1)


class Neither:
    pass


class Every(Proposer):
    """Its drafts are right, but it has them only now and then."""

    def __init__(self, passes, drafts, config):
        self.passes, self.drafts, self.count = passes, drafts, 0
        assert config.num_speculative_tokens == (5 if passes == 1 else None)

    def begin(self, requests):
        self.count = self.count + 1 if all(request.decoding for request in requests) else 0

    def propose(self, requests):
        for request in requests if self.count % self.passes == 0 else ():
            request.proposal = [Draft(10)] * self.drafts


class Memory(Proposer):
    """It drafts a token for each request that it has seen end."""

    def attach(self, engine):
        self.seen = 0

    def release(self, request):
        self.seen += 1

    def close(self):
        self.seen = 0

    def propose(self, requests):
        for request in requests:
            request.proposal = [Draft(10)] * self.seen
