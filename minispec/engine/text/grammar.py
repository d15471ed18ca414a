"""Compiles grammars for one model's tokenizer. Any thread but the engine's should do it."""

import contextlib
import hashlib
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from minispec.api.errors import RequestError, UnavailableError
from minispec.api.grammar_effort import QUICK_S, UNLIMITED, Effort, MoreEffortError, Terms
from minispec.api.params import FORMS, StructuredOutputs
from minispec.engine.text.grammar_source import check_size, write_source
from minispec.engine.text.grammar_trial import (
    MAX_COMPILE_S,
    GrammarError,
    TooSlowError,
    TrialProcess,
    new_matcher,
)

if TYPE_CHECKING:  # it imports torch, which `bench plan` and `--help` do without
    from minispec.engine.text.tokenizer import Tokenizer

REMEMBERED_TRIALS = 128
FULL_CREDIT_S = 0.5


@dataclass(eq=False)
class Grammar:
    """For the prompts and choices of one request.

    Copies of a matcher share its lexer, which grows and can fail for good. So no two requests
    share a grammar, however equal theirs are.
    """

    source: str  # in llguidance's JSON
    start: LLMatcher  # only ever copied
    vocabulary: LLTokenizer
    vocab_size: int  # the model's, which may be less than the tokenizer's
    credit_s: float = FULL_CREDIT_S  # what its masks may yet take of the engine's thread
    turn_s: float = 0.0  # what one output's masks took last


class TrialResult(NamedTuple):
    """Of a trial. A refusal is remembered too: it may have taken seconds."""

    source: str = ""  # to compile
    refusal: str = ""
    effort: Effort = Effort.KNOWN  # that compiling it again takes


class GrammarCompiler:
    """Safe to share among threads. It costs nothing until it is prepared or used."""

    def __init__(
        self, tokenizer: "Tokenizer", vocab_size: int, eos_token_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._trials: dict[Effort, TrialProcess] = {}
        self._verdicts = OrderedDict[bytes, TrialResult]()  # the least recently used first

    def compile(self, structured_outputs: Mapping[str, Any], terms: Terms = UNLIMITED) -> Grammar:
        """Raises RequestError with the cause. Otherwise as `compile_source`."""
        wanted = StructuredOutputs.read(structured_outputs)
        try:
            self.prepare()
            source = write_source(wanted, self._tokenizer, self._eos_token_ids)
            return self.compile_source(source, terms)
        except GrammarError as error:
            form = next(name for name in FORMS if getattr(wanted, name) not in (None, False))
            raise RequestError(
                f"structured_outputs: cannot enforce this {form}: {error}", "structured_outputs"
            ) from None

    def compile_source(self, source: str, terms: Terms) -> Grammar:
        """Raises GrammarError, MoreEffortError, or UnavailableError if no trial can be run."""
        check_size(len(source))
        vocabulary = self.prepare()
        key = hashlib.sha256(ascii((terms.salt, source)).encode()).digest()
        verdict = self._recall(key)
        if verdict:
            terms.require(verdict.effort)
        else:
            verdict = self._try(source, terms)
        if verdict.refusal:
            self._remember(key, verdict)
            raise GrammarError(verdict.refusal)
        started_s = time.thread_time()
        matcher = new_matcher(vocabulary, verdict.source)
        quick = time.thread_time() - started_s <= QUICK_S
        self._remember(key, verdict._replace(effort=Effort.KNOWN if quick else Effort.KNOWN_SLOW))
        return Grammar(verdict.source, matcher, vocabulary, self._vocab_size)

    def prepare(self) -> LLTokenizer:
        """Index the vocabulary, once. That holds the GIL for up to a second."""
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = self._index()
            return self._vocabulary

    def prepare_early(self) -> None:
        """For a server. If it fails, a request that needs a grammar is told the cause."""
        with contextlib.suppress(GrammarError):
            self.prepare()

    def close(self) -> None:
        for trial in self._trials.values():
            trial.close()

    def _try(self, source: str, terms: Terms) -> TrialResult:
        terms.require(Effort.SHORT_TRIAL)
        last = terms.effort == Effort.FULL_TRIAL
        try:
            return TrialResult(
                self._trials[terms.effort if last else Effort.SHORT_TRIAL].run(source)
            )
        except GrammarError as error:
            if isinstance(error, TooSlowError) and not last:
                raise MoreEffortError(Effort.FULL_TRIAL) from None
            return TrialResult(refusal=str(error))
        except ChildProcessError as error:
            raise UnavailableError(f"{error}; try again") from None

    def _recall(self, key: bytes) -> TrialResult | None:
        with self._lock:
            return self._verdicts.get(key)

    def _remember(self, key: bytes, verdict: TrialResult) -> None:
        with self._lock:
            self._verdicts[key] = verdict
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > REMEMBERED_TRIALS:
                self._verdicts.popitem(last=False)

    def _index(self) -> LLTokenizer:
        if self._tokenizer.hf is None or not self._eos_token_ids:
            raise GrammarError("the model needs a tokenizer and an end token")
        backend = self._tokenizer.backend
        description, size = backend.to_str(), max(self._vocab_size, backend.get_vocab_size())
        try:
            vocabulary = LLTokenizer(description, size, self._eos_token_ids)
        except ValueError as error:
            raise GrammarError(f"llguidance cannot read the model's tokenizer: {error}") from None
        for effort, limit_s in ((Effort.SHORT_TRIAL, QUICK_S), (Effort.FULL_TRIAL, MAX_COMPILE_S)):
            self._trials[effort] = trial = TrialProcess(
                description, size, self._eos_token_ids, limit_s
            )
            weakref.finalize(self, trial.close)
        return vocabulary
