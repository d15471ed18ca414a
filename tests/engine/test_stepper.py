"""One `LLM` under threads, an event loop, signals and forks."""

import asyncio
import contextlib
import contextvars
import gc
import multiprocessing
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from minispec import LLM, GenerationError, MinispecError, Plan, Proposer, RequestError
from tests.support.engines import EXACT, generate, greedy, make_engine, random_prompts, token_ids
from tests.support.models import make_model, reference_greedy, save_model
from tests.support.servers import eventually

PROMPTS = random_prompts(range(5, 45))
ENDLESS = greedy(900)
HELLO = [{"role": "user", "content": "Hi"}]


class Hook(Proposer):
    """Calls a function in each step, with the size of its batch."""

    def __init__(self, function):
        self.function = function

    def begin(self, requests):
        self.function(len(requests))


class Mine(Exception):
    pass


@pytest.fixture
def llm(target):
    with LLM(target, **EXACT) as llm:
        yield llm


@pytest.fixture
def slow_llm(target):
    """On it, `ENDLESS` stands still after its first pieces, until a caller ends it."""

    class Brake(Proposer):
        def begin(self, requests):
            if any(len(request.tokens) > 100 for request in requests):
                eventually(lambda: not llm._stepper._inbox.empty())

    with LLM(target, Brake(), **EXACT) as llm:
        yield llm


def is_clean(llm):
    engine = llm.engine
    idle = not engine.has_unfinished_requests() and not engine.scheduler.busy
    return idle and engine.pool.usage == 0 and not any(engine.pool.owners)


def works(llm, target):
    results = llm.generate(PROMPTS[0], greedy(8), use_tqdm=False)
    return token_ids(results) == [reference_greedy(target, PROMPTS[0], 8)]


def joined(pieces):
    return [token for piece in pieces for token in piece.token_ids]


def test_eight_threads_and_a_loop_get_their_own_tokens_from_shared_batches(target, drafter):
    params = [greedy(10 + seed % 7, temperature=seed % 2, seed=seed) for seed in range(40)]
    alone = make_engine(target)
    expected = [token_ids(generate(alone, [p], q))[0] for p, q in zip(PROMPTS, params, strict=True)]

    def call(index):
        if index % 3:
            return token_ids(llm.generate(PROMPTS[index], params[index], use_tqdm=False))[0]
        return joined(llm.stream(PROMPTS[index], params[index]))

    async def follow(index):
        return joined([piece async for piece in llm.astream(PROMPTS[index], params[index])])

    async def follow_all():
        return await asyncio.gather(*map(follow, range(32, 40)))

    def note_batch(requests):
        sizes.append(len(requests))
        if len(sizes) == 1:  # however slowly the callers start
            eventually(lambda: llm._stepper._inbox.qsize() + len(requests) >= 16)
        begin(requests)

    with LLM(target, {"model": drafter, "policy": "ordinary"}, **EXACT) as llm:
        sizes, begin, llm.engine.proposer.begin = [], llm.engine.proposer.begin, note_batch
        with ThreadPoolExecutor(8) as threads:
            from_threads = threads.map(call, range(32))
            from_loop = asyncio.run(follow_all())
        assert [*from_threads, *from_loop] == expected
        assert max(sizes) == 16 and llm.engine.stats.speculation.accepted and is_clean(llm)


def interrupt(call, seconds):
    """Send a real SIGINT that long into `call`, which must raise KeyboardInterrupt and no other."""

    def send():
        with armed:
            time.sleep(seconds)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if not caught.wait(30):  # Python drops an exception that is raised in a finalizer
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    armed, caught, sender = threading.Lock(), threading.Event(), threading.Thread(target=send)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    armed.acquire()
    sender.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            armed.release()
            call()
            time.sleep(60)  # for a signal that is late
    finally:
        caught.set()
        sender.join()
        signal.signal(signal.SIGINT, previous)


def test_500_interrupts_leave_no_request_or_block(target):
    def stream():
        with contextlib.closing(llm.stream(PROMPTS[0], ENDLESS)) as pieces:
            for _ in pieces:
                pass

    rng = random.Random(0)
    params = [greedy(1), greedy(3, n=2), ENDLESS]
    calls = [
        lambda: llm.generate(PROMPTS[:3], params, use_tqdm=False),
        lambda: llm.generate(PROMPTS[:3], params, use_tqdm=True),
        stream,
    ]
    with LLM(target, {"method": "ngram"}, **EXACT) as llm:
        for _ in range(500):
            interrupt(rng.choice(calls), 10 ** rng.uniform(-4.5, -2))
            assert is_clean(llm)
        assert llm.engine.stats.finished["abort"] > 50 and works(llm, target)


def test_an_interrupt_spares_other_callers(llm, target):
    other = llm.stream(PROMPTS[1], greedy(200))
    first = next(other)
    interrupt(lambda: llm.generate(PROMPTS[0], ENDLESS, use_tqdm=False), 0.02)
    assert joined([first, *other]) == reference_greedy(target, PROMPTS[1], 200)


@pytest.mark.parametrize(
    "method", ["propose", "begin", "launched", "meanwhile", "observe", "release", "idle"]
)
@pytest.mark.parametrize("streams", [False, True])
def test_a_proposer_that_raises_gives_its_own_error(target, method, streams):
    def fail(*_):
        raise Mine

    proposer, params = Proposer(), greedy(3, n=3)
    with LLM(target, proposer, **EXACT) as llm:
        setattr(proposer, method, fail)
        with pytest.raises(Mine):
            list(llm.stream("Hi", params) if streams else llm.generate(PROMPTS[:2], params, False))
        released = []
        delattr(proposer, method)
        proposer.release = released.append
        assert is_clean(llm) and works(llm, target) and len(released) == 1


def test_a_policy_that_raises_gives_its_own_error(target, drafter):
    class Once:
        raised = False

        def plan(self, measured):
            if not self.raised:
                self.raised = True
                raise Mine
            return Plan("one", 1, wait_for_repairs=True, wait_for_continuations=True)

    with LLM(target, {"model": drafter, "policy": Once()}, **EXACT) as llm:
        with pytest.raises(Mine):
            llm.generate(PROMPTS[:3], greedy(), use_tqdm=False)
        assert is_clean(llm) and works(llm, target)


def test_a_proposer_cannot_call_its_own_llm(llm):
    llm.engine.use(Hook(lambda _: llm.generate("Hi", use_tqdm=False)))
    with pytest.raises(MinispecError, match="cannot call the LLM that it serves"):
        llm.generate("Hi", use_tqdm=False)


def test_a_failed_prompt_raises_and_the_others_are_kept(tmp_path):
    model = make_model()
    model.model.embed_tokens.weight.data[2] = torch.nan
    with LLM(save_model(tmp_path, model), **EXACT) as llm:
        with pytest.raises(GenerationError, match="prompt 1: .*not finite") as error:
            llm.generate([PROMPTS[0], [5, 2]], greedy(4), use_tqdm=False)
        with pytest.raises(GenerationError, match="not finite"):
            list(llm.stream([5, 2]))
    assert token_ids(error.value.results) == [reference_greedy(tmp_path, PROMPTS[0], 4), []]


@pytest.mark.parametrize("prompt", ["Hi", PROMPTS[0], {"prompt": "Hi"}, HELLO], ids=str)
def test_a_streams_pieces_add_up_to_the_result(llm, prompt):
    params = greedy(60, n=3, temperature=3, seed=1, logprobs=1, stop=["e", "a"])
    [result] = (llm.chat if prompt is HELLO else llm.generate)(prompt, params, use_tqdm=False)
    pieces = list(llm.stream(prompt, params))
    for output in result.outputs:
        *early, last = own = [piece for piece in pieces if piece.index == output.index]
        assert (joined(own), "".join(piece.text for piece in own)) == (
            output.token_ids,
            output.text,
        )
        assert [row.keys() for piece in own for row in piece.logprobs] == [
            row.keys() for row in output.logprobs
        ]
        assert (last.finish_reason, last.stop_reason) == (output.finish_reason, output.stop_reason)
        assert not any(piece.finish_reason for piece in early)


def test_a_bad_stream_is_refused(llm):
    with pytest.raises(RequestError, match="the prompt is empty"):
        next(llm.stream([]))
    with pytest.raises(RequestError, match="need messages"):
        next(llm.stream("Hi", tools=[{"type": "function"}]))
    with pytest.raises(RequestError, match="a list of messages"):
        asyncio.run(anext(llm.astream([*HELLO, "Hi"])))


def test_a_stream_that_is_closed_dropped_or_cancelled_is_aborted(slow_llm):
    llm = slow_llm

    async def close_one_and_cancel_one():
        async with contextlib.aclosing(llm.astream("Hi", ENDLESS)) as pieces:
            await anext(pieces)
        assert is_clean(llm)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                pieces = llm.astream("Hi", ENDLESS)
                await anext(pieces)
                deadline.reschedule(0)
                async for _ in pieces:
                    pass
        assert is_clean(llm)

    with contextlib.closing(llm.stream("Hi", ENDLESS)) as pieces:
        next(pieces)
    assert is_clean(llm)
    next(llm.stream("Hi", ENDLESS))
    assert is_clean(llm)
    asyncio.run(close_one_and_cancel_one())
    assert llm.engine.stats.finished["abort"] == 4


def test_closing_fails_the_open_calls(slow_llm):
    pieces, engine = slow_llm.stream("Hi", ENDLESS), slow_llm.engine
    next(pieces)
    slow_llm.close()
    with pytest.raises(MinispecError, match="closed"):
        list(pieces)
    assert engine.pool.usage == 0


def test_the_engine_can_be_driven_by_hand_between_calls(llm, target):
    for _ in range(3):
        assert works(llm, target)
        results = generate(llm.engine, PROMPTS[:1], greedy(8))
        assert token_ids(results) == [reference_greedy(target, PROMPTS[0], 8)]


def test_a_step_has_its_callers_settings(llm):
    variable, seen = contextvars.ContextVar("variable", default=0), []
    modes = [variable.get, torch.get_num_threads, torch.is_inference_mode_enabled]
    llm.engine.use(Hook(lambda _: seen.append([mode() for mode in modes])))
    llm.generate("Hi", greedy(1), use_tqdm=False)
    variable.set(7)
    torch.set_num_threads(2)
    try:
        with torch.inference_mode():
            llm.generate("Hi", greedy(1), use_tqdm=False)
    finally:
        torch.set_num_threads(1)
    assert seen == [[0, 1, False], [7, 2, True]]


def test_an_llm_that_nobody_holds_is_closed(target):
    def fail(_):
        raise Mine

    threads = set(threading.enumerate())
    llm = LLM(target, Hook(fail), **EXACT)
    with contextlib.suppress(Mine):
        llm.generate("Hi", use_tqdm=False)
    [thread], engine = set(threading.enumerate()) - threads, weakref.ref(llm.engine)
    del llm
    eventually(lambda: gc.collect() >= 0 and engine() is None)
    eventually(lambda: not thread.is_alive())  # it may itself have dropped the last reference


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_may_use_an_idle_llm_and_not_a_busy_one(slow_llm, target):
    llm = slow_llm

    def in_a_fork(check):
        child = multiprocessing.get_context("fork").Process(target=check)
        child.start()
        child.join(60)
        child.kill()
        return child.exitcode == 0

    def is_refused():
        with pytest.raises(MinispecError, match="forked while"):
            llm.generate("Hi", use_tqdm=False)

    assert works(llm, target) and in_a_fork(lambda: sys.exit(not works(llm, target)))
    with contextlib.closing(llm.stream("Hi", ENDLESS)) as pieces:
        next(pieces)
        assert in_a_fork(is_refused)
