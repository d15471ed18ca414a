"""Compiles each new grammar in a child process first, under hard limits.

llguidance's own limits bound neither time nor memory, and a long chain of rules overflows its
stack, which ends the process. What the child has survived is safe to compile in the engine's.

The child indexes the vocabulary once and forks for each grammar, so a trial that hits a limit
costs no restart. It runs this file as a script, and imports nothing of the package.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
from threading import Lock, Timer
from typing import Any, NoReturn

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

MAX_COMPILE_S = 2.0  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_COMPILE_MIB = 200
STACK_MIB = 2  # a quarter of what a thread usually has
MAX_LEXER_STATES = 250_000  # of about 0.5 kB each; they are made as the output needs them
MAX_FIXED_BYTES = 2**15  # llguidance tokenizes all that is left of a fixed text for each mask
MAX_ERROR_CHARACTERS = 400

# By the wall clock, a child that is silent for this long counts as frozen.
START_S = 60.0
GRACE_S = 5.0
SLOWDOWN = 10  # times a trial's CPU time, on top of the grace
ATTEMPTS = 3
CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)  # out of stack, or out of memory


class GrammarError(Exception):
    """The message says what is wrong with a grammar."""


class TooSlowError(GrammarError):
    """The grammar has used up its trial's CPU time."""


def new_matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    """With its first mask computed, which may cost as much as compiling."""
    limits = LLParserLimits(max_lexer_states=MAX_LEXER_STATES, verbose_errors=False)
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise GrammarError(cause_of_error(matcher))
    return matcher


def cause_of_error(matcher: LLMatcher) -> str:
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        return "no token can continue the text"
    cause = error.partition("\n<")[0]  # the rest is a dump of the parser's state
    return " ".join(cause[:MAX_ERROR_CHARACTERS].split())


class TrialProcess:
    """One grammar at a time. The child starts at the first, and again if it dies or freezes."""

    def __init__(
        self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int], limit_s: float
    ) -> None:
        self.limit_s = limit_s
        self._setup = [tokenizer_json, vocab_size, eos_token_ids]
        self._child: subprocess.Popen[str] | None = None
        self._lock = Lock()

    def run(self, source: str) -> str:
        """The source with any GBNF turned into Lark.

        Raises GrammarError for the grammar's own fault, and ChildProcessError for any other.
        """
        with self._lock:
            status, answer = self._insist(source)
        if status == -signal.SIGPROF:
            raise TooSlowError(f"it takes over {self.limit_s:g} s to compile")
        if status:
            raise GrammarError(
                f"it nests too deeply, or takes over {MAX_COMPILE_MIB} MiB to compile"
            )
        source, refusal = json.loads(answer)
        if refusal:
            raise GrammarError(refusal)
        return str(source)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                _kill(child)

    def _insist(self, source: str) -> tuple[int, str]:
        """The exit status and the answer of a trial that nothing outside has disturbed."""
        question = [source, self.limit_s, MAX_COMPILE_MIB]
        for _ in range(ATTEMPTS):
            try:
                child = self._child or self._start()
                status, answer = _ask(child, question, GRACE_S + SLOWDOWN * self.limit_s)
                if status >= 0 or -status in (signal.SIGPROF, *CRASHES):
                    return status, answer
            except (OSError, ValueError):  # a broken pipe, or no whole answer
                if not self._child:  # it was closed on purpose, or could not be started
                    break
                self.close()
            except BaseException:  # after Ctrl-C, the next grammar would get this one's answer
                self.close()
                raise
        raise ChildProcessError("the process that tries grammars does not start, or does not last")

    def _start(self) -> subprocess.Popen[str]:
        self._child = child = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,  # the child ends when this closes, however we end
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        _ask(child, self._setup, START_S)
        return child


def _ask(child: subprocess.Popen[str], question: Any, deadline_s: float) -> Any:
    assert child.stdin and child.stdout
    watchdog = Timer(deadline_s, _kill, [child])  # which ends a blocked write as well as a read
    watchdog.daemon = True
    watchdog.start()
    try:
        print(json.dumps(question), file=child.stdin, flush=True)
        return json.loads(child.stdout.readline())
    finally:
        watchdog.cancel()


def _kill(child: subprocess.Popen[str]) -> None:
    """With its fork."""
    if child.returncode is None:  # until it is reaped, no other process can have its id
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS's, for a zombie
            os.killpg(child.pid, signal.SIGKILL)


def _serve() -> None:
    vocabulary = LLTokenizer(*json.loads(sys.stdin.readline()))
    print("{}", flush=True)
    for line in sys.stdin:
        reading, writing = os.pipe()
        if not (fork := os.fork()):
            _be_the_fork(vocabulary, line, writing)
        os.close(writing)
        with open(reading) as pipe:
            answer = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        print(json.dumps([status, answer]), flush=True)


def _be_the_fork(vocabulary: LLTokenizer, question: str, pipe: int) -> NoReturn:
    try:
        os.close(sys.stdout.fileno())  # or the engine would not see the child's death at once
        source, limit_s, limit_mib = json.loads(question)
        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_STACK: STACK_MIB * 2**20}
        if sys.platform == "linux":
            limits[resource.RLIMIT_DATA] = psutil.Process().memory_info().data + limit_mib * 2**20
        for name, limit in limits.items():
            resource.setrlimit(name, (limit, limit))
        signal.setitimer(signal.ITIMER_PROF, limit_s)  # its signal ends the process
        with open(pipe, "w") as answer:
            json.dump(_try(vocabulary, source), answer)
        os._exit(0)
    finally:
        os._exit(1)


def _try(vocabulary: LLTokenizer, source: str) -> tuple[str, str]:
    """The source to compile, or why not."""
    try:
        source = _without_gbnf(source)
        if len(new_matcher(vocabulary, source).compute_ff_bytes()) > MAX_FIXED_BYTES:
            raise GrammarError(f"it starts with over {MAX_FIXED_BYTES} bytes of fixed text")
        return source, ""
    except MemoryError:
        raise  # to end as llguidance does without memory
    except Exception as error:  # the reader of GBNF raises plain Exception
        return "", str(error)[:MAX_ERROR_CHARACTERS] or type(error).__name__


def _without_gbnf(source: str) -> str:
    whole = json.loads(source)
    for grammar in whole["grammars"]:
        if "gbnf" in grammar:
            grammar["lark_grammar"] = gbnf_to_lark(grammar.pop("gbnf"))
    return json.dumps(whole)


if __name__ == "__main__":
    _serve()
