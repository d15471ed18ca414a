"""`LLM`: the engine behind a Python interface that threads and event loops may share."""

import asyncio
import functools
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

from minispec.api.errors import ConfigError, MinispecError, RequestError
from minispec.api.messages import for_template
from minispec.api.options import is_kind
from minispec.api.outputs import GenerationError, OutputPiece, RequestOutput
from minispec.api.params import SamplingParams
from minispec.assemble import build_target
from minispec.cli.vllm import from_keywords
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.engine.core import Engine
from minispec.engine.job import Job
from minispec.engine.model.update import Source
from minispec.engine.proposer import Proposer
from minispec.engine.runner.follower import follow_if_launched
from minispec.engine.stepper import CLOSED, Stepper
from minispec.engine.text.prompts import Checked, CheckedParams, Prompt
from minispec.engine.waiting import AsyncStreamJob, BlockingJob, PieceReader, ProgressJob, StreamJob

Conversation = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A target model. Keywords are the fields of `EngineConfig`, which are the server's flags.

    `speculative_config` holds the fields of `SpeculativeConfig`, or is a `Proposer` of your own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        speculative_config: Mapping[str, Any] | Proposer | None = None,
        **options: Any,
    ) -> None:
        config = from_keywords(EngineConfig, {"model": model, **options})
        follow_if_launched(config)
        if isinstance(speculative_config, Proposer):
            engine = Engine(config, proposers=[speculative_config])
            try:
                engine.use(speculative_config)
            except BaseException:
                engine.close()
                raise
        elif isinstance(speculative_config, Mapping | None):
            engine = build_target(
                config, from_keywords(SpeculativeConfig, speculative_config or {})
            )
        else:
            raise ConfigError("speculative_config must be a dict or a Proposer")
        stepper = Stepper(engine)
        stepper.start()
        self._stepper: Stepper | None = stepper
        self._finalizer = weakref.finalize(self, stepper.close)

    @property
    def engine(self) -> Engine:
        """Drive it by hand from one thread, and only while no call or stream is under way."""
        return self._open_stepper().engine

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Complete the prompts, and return the results in the same order.

        Every prompt is checked first: a bad one raises RequestError before any work is done.
        """
        stepper = self._open_stepper()
        batch: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if batch and is_kind(batch[0], int):
            batch = [batch]
        checked = self._check(batch, sampling_params)
        job = ProgressJob(checked, stepper.engine.stats) if use_tqdm else BlockingJob(checked)
        _wait_for(job, stepper)
        return job.results

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. The template is given the `tools`."""
        conversations: Any = [messages] if _is_conversation(messages) else messages
        prompts = [self._render(each, chat_template_kwargs, tools) for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm)

    def stream(
        self,
        prompt_or_messages: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
    ) -> Generator[OutputPiece, None, None]:
        """Yield the output of one prompt or conversation as it grows. Closing this aborts it."""
        stepper, reader = self._open_stepper(), PieceReader()
        checked = self._check_one(prompt_or_messages, sampling_params, chat_template_kwargs, tools)
        job = StreamJob(checked)
        try:
            stepper.submit(job)
            ended = False
            while not ended:
                job.wait()
                ended = job.ended  # before the pieces are read, so that none is missed
                yield from reader.read(job)
        finally:
            stepper.withdraw(job)
            while stepper.will_end(job):
                job.wait()
        _raise_failure(job)

    async def astream(
        self,
        prompt_or_messages: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
    ) -> AsyncGenerator[OutputPiece, None]:
        """`stream` for asyncio. Cancelling the task that awaits it aborts it, too."""
        stepper, reader = self._open_stepper(), PieceReader()
        checked = await asyncio.to_thread(  # a long prompt or a grammar would stall the loop
            self._check_one, prompt_or_messages, sampling_params, chat_template_kwargs, tools
        )
        job = AsyncStreamJob(checked)
        try:
            stepper.submit(job)
            ended = False
            while not ended:
                await job.wait()
                ended = job.ended
                for piece in reader.read(job):
                    yield piece
        finally:
            stepper.withdraw(job)
            while stepper.will_end(job):
                await job.wait()
        _raise_failure(job)

    def update_weights(self, source: Source) -> None:
        """Take weights from a checkpoint's folder, or some from pairs of a name and a tensor.

        Open requests finish first, and later ones wait. The prefix cache is emptied. A tensor that
        does not fit raises CheckpointError before anything changes.
        """
        if isinstance(source, Iterator):  # here, as it may gather tensors from a trainer's ranks
            source = list(source)
        self._run_alone(functools.partial(self.engine.update_weights, source))

    def reset_prefix_cache(self) -> None:
        """Forget all prefixes, once the open requests have finished."""
        self._run_alone(self.engine.reset_prefix_cache)

    def close(self) -> None:
        """End the processes that this object started, and let go of the model."""
        self._stepper = None
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_stepper(self) -> Stepper:
        stepper = self._stepper
        if stepper is None:
            raise MinispecError(CLOSED)
        return stepper

    def _run_alone(self, work: Callable[[], None]) -> None:
        job = BlockingJob([])
        job.alone = work
        _wait_for(job, self._open_stepper())

    def _render(
        self, messages: Any, template_kwargs: Mapping[str, Any] | None, tools: Tools | None
    ) -> Prompt:
        if not _is_conversation(messages) or not all(isinstance(m, Mapping) for m in messages):
            raise RequestError("a conversation is a list of messages, each with role and content")
        options = dict(template_kwargs or {})
        if tools:
            options["tools"] = tools
        text = self.engine.tokenizer.render_chat([for_template(m) for m in messages], options)
        return {"prompt": text, "add_special_tokens": False}

    def _check(self, prompts: Sequence[Any], sampling_params: Params) -> list[Checked]:
        engine = self.engine
        given = sampling_params or SamplingParams(**engine.defaults.sampling)
        each = list(given) if isinstance(given, Sequence) else [given] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts, but {len(each)} SamplingParams")
        shared: dict[int, CheckedParams] = {}  # by identity, so that a grammar is compiled once
        checked = []
        for index, (prompt, params) in enumerate(zip(prompts, each, strict=True)):
            try:
                if id(params) not in shared:
                    shared[id(params)] = engine.checker.check_params(params)
                checked.append(engine.checker.check(prompt, shared[id(params)]))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}", error.param) from None
        return checked

    def _check_one(
        self,
        prompt: Any,
        params: SamplingParams | None,
        template_kwargs: Mapping[str, Any] | None,
        tools: Tools | None,
    ) -> list[Checked]:
        if _is_conversation(prompt):
            prompt = self._render(prompt, template_kwargs, tools)
        elif template_kwargs or tools:
            raise RequestError("tools and chat_template_kwargs need messages, not a plain prompt")
        return self._check([prompt], params)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def _wait_for(job: BlockingJob, stepper: Stepper) -> None:
    try:
        stepper.submit(job)
        while not job.ended:
            job.wait()
    finally:  # after Ctrl-C, the next call starts clean
        stepper.withdraw(job)
        while stepper.will_end(job):
            job.wait()
    _raise_failure(job)


def _raise_failure(job: Job) -> None:
    if job.error is not None:
        raise job.error
    for index, result in enumerate(job.results):
        for output in result.outputs:
            if output.error is not None:
                raise GenerationError(f"prompt {index}: {output.error}", job.results)
