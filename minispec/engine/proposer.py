"""The interface through which an engine gets its drafts."""

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, NamedTuple

from minispec.engine.request import Outcome, Request

if TYPE_CHECKING:
    from minispec.engine.core import Engine
    from minispec.engine.states import States


class Step(NamedTuple):
    outcomes: Sequence[Outcome]
    num_tokens: int  # computed in the pass
    started_s: float
    duration_s: float
    prefill: bool  # whether the pass read any prompt
    prompt_tokens: int = 0  # of `num_tokens`
    states: "States | None" = None  # if the proposer asks for hidden states or logits


class Proposer:
    """Override what you need. This base class proposes nothing, which is plain decoding.

    The engine calls every method from the thread that steps it, and only about requests that
    allow speculation. Whatever is proposed, the output stays the same.
    """

    checked = False  # True promises sound chains within `request.room`, and spares their check

    # What `Step.states` is to hold. The engine reads these two right after `attach`.
    hidden_layers: Sequence[int] = ()  # j: the residual stream entering layer j, before any norm
    wants_logits = False  # before any penalty or temperature

    # For a proposer that keeps a cache of its own by the target's slots.
    kv_bytes_per_token = 0  # counted when the pool is sized
    loaded_bytes = 0  # that it holds of the target's GPU before the target loads, counted likewise
    reserved_bytes = 0  # that it will take there later
    kv_lookahead = 0  # later tokens that a slot depends on, which a prefix hit must match too

    def attach(self, engine: "Engine") -> None:
        """Called once, when the engine is ready."""

    def propose(self, requests: Sequence[Request]) -> None:
        """Set `request.proposal` for any of these decoding requests. The engine may cut it."""

    def abstain(self) -> bool:
        """True gives up `propose` and `begin` for the next pass, which a GPU then starts sooner."""
        return type(self) is Proposer

    def sitting_out(self) -> Container[Request]:
        """Of the requests just offered, those to leave out of the coming pass."""
        return ()

    def begin(self, requests: Sequence[Request]) -> None:
        """These requests are in the pass that starts now, be it to read their prompts."""

    def launched(self) -> None:
        """The pass is on a GPU's queue, or a CPU has run it. Its sampling is still to be queued."""

    def meanwhile(self, ready: Callable[[], bool]) -> None:
        """All is queued, and the engine would wait now. Work until `ready` costs no time."""

    def observe(self, step: Step) -> None:
        """The pass is over, and its tokens are committed."""

    def release(self, request: Request) -> None:
        """The request has ended. It may be one that this proposer never saw."""

    def idle(self) -> None:
        """Called when the engine runs out of work, and now and then while it has none."""

    def close(self) -> None:
        """Give up processes, sockets and files."""

    def status(self) -> dict[str, float | str]:
        """Current figures for the log and `/metrics`. Other threads call this one."""
        return {}
