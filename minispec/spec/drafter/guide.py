"""Has a session follow its request's grammar, from the moment that is compiled.

Until then, or if it cannot be, the session guesses freely. The target masks all the same.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from minispec.api.drafts import Draft
from minispec.api.errors import UnavailableError
from minispec.api.grammar_effort import Terms
from minispec.engine.sampling.sampler import Sampler
from minispec.engine.text.grammar import Grammar, GrammarCompiler
from minispec.engine.text.grammar_trial import GrammarError


class Compilation:
    """Cancelled when no session holds it any more."""

    def __init__(self, future: Future[Grammar | None]) -> None:
        self._future = future
        weakref.finalize(self, future.cancel)

    @property
    def grammar(self) -> Grammar | None:
        return self._future.result() if self._future.done() and not self.lost else None

    @property
    def lost(self) -> bool:
        """Whether it failed through no fault of the grammar's."""
        return self._future.done() and isinstance(self._future.exception(), UnavailableError)


class Compilations:
    """Compiles beside the stepping thread, and once for the open sessions that share a source."""

    def __init__(self, compiler: GrammarCompiler, counts: Counter[str]) -> None:
        self.executor: Executor = ThreadPoolExecutor(1, "minispec-grammars")
        self._compiler = compiler
        self._counts = counts
        self._open = weakref.WeakValueDictionary[tuple[str, str], Compilation]()

    def start(self, source: str, salt: str) -> Compilation:
        """Those who must not share a prefix cache share no grammar either."""
        compilation = self._open.get((source, salt))
        if compilation is None or compilation.lost:
            try:
                compilation = Compilation(self.executor.submit(self._compile, source, salt))
            except RuntimeError:  # the main thread has returned, and executors take no more
                compilation = Compilation(Future())
            self._open[source, salt] = compilation
        return compilation

    def _compile(self, source: str, salt: str) -> Grammar | None:
        try:
            return self._compiler.compile_source(source, Terms(salt))
        except GrammarError:
            self._counts["unusable_grammars"] += 1
            return None
        except UnavailableError:
            self._counts["unusable_grammars"] += 1
            raise


class Guide:
    def __init__(self, compilation: Compilation, sampler: Sampler, prompt_len: int) -> None:
        self._compilation = compilation
        self._sampler = sampler
        self._prompt_len = self._told = prompt_len

    def follow(self, committed: list[int], kept: int) -> None:
        """The target's tokens, of which the first `kept` are as they were."""
        sampler = self._sampler
        if not sampler.constraint or kept < self._told:
            if not (grammar := self._compilation.grammar):
                return
            sampler.constrain(grammar)
            self._told = self._prompt_len
        assert sampler.constraint
        sampler.constraint.advance(committed[self._told :])
        self._told = max(self._told, len(committed))

    def forced(self, guesses: Sequence[Draft], limit: int, vocab_size: int) -> list[Draft]:
        """What must follow these guesses, up to `limit` in all. It takes no step of the model."""
        sampler, path = self._sampler, [guess.token for guess in guesses]
        while sampler.constraint and sampler.exact and len(path) < limit:
            [state] = sampler.constraint.states([path])
            if not state or state.forced is None or state.forced >= vocab_size:
                break
            path.append(state.forced)
        return [Draft(token, confidence=1.0) for token in path[len(guesses) :]]
