"""Loads a model with its KV cache, and runs batches through it."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from minispec.api.errors import ConfigError, UnavailableError, first_line
from minispec.api.options import is_kind
from minispec.config import EngineConfig
from minispec.engine.attention import backends
from minispec.engine.batch import Batch, WeightShapes
from minispec.engine.device import hardware
from minispec.engine.device.transfer import Download, upload
from minispec.engine.model import update
from minispec.engine.model.architecture import check_divisible, read_architecture
from minispec.engine.model.decoder import Taps
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.formats import load_decoder
from minispec.engine.model.linear import kernels_for
from minispec.engine.model.weights import DummyWeights, SafetensorsWeights, Weights
from minispec.engine.parallel.ranks import Ranks, launched_rank
from minispec.engine.parallel.shard import Shard
from minispec.engine.proposer import Proposer
from minispec.engine.runner import memory
from minispec.engine.runner.graphs import CudaRecorder, Graphs, Record
from minispec.engine.runner.limits import Limits, max_picks, model_len
from minispec.engine.states import Seen

log = logging.getLogger(__name__)

NOT_GIVEN = 2**62  # as a number of blocks: above any rank's own


class Runner:
    """One rank's. Rank 0 is given no `ranks`: it starts or joins the others itself."""

    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        ranks: Ranks | None = None,
        proposers: Sequence[Proposer] = (),
    ) -> None:
        """The pool leaves room for the memory that `proposers` ask for."""
        self.arch = read_architecture(files)
        check_divisible(self.arch, config.tensor_parallel_size)
        self.max_model_len = model_len(config, self.arch)
        self.max_picks = max_picks(config)
        self.graphs: Graphs | None = None
        self.recorder: Callable[[], Record] | None = None  # where graphs can be recorded
        self.seen: Seen | None = None  # of the last pass, while a proposer watches
        self._hidden_layers: tuple[int, ...] = ()
        self._all_logits = False
        self._beside = memory.needs_of(proposers)
        size = 1 if config.simulated else config.tensor_parallel_size  # it stands for all ranks
        # Ranks under torchrun meet first, and then download side by side. Our own start only once
        # the download is done.
        self.ranks = ranks or (Ranks.form(config) if launched_rank(size) == 0 else None)
        self._failure = ""
        try:
            weights = None if config.made_up else SafetensorsWeights(files)
            self.ranks = self.ranks or (Ranks.form(config) if size > 1 else None)
            self._load(config, weights)
        except BaseException:
            self.close()
            raise

    def forward(self, batch: Batch) -> torch.Tensor:
        """Fill in the batch's KV, and return its logits [logit rows, vocabulary]."""
        if self._hidden_layers or self._all_logits:
            return self._forward_watched(batch)
        with self._in_step_with_ranks(batch):
            return self.run_shard(batch)

    def watch(self, proposer: Proposer) -> None:
        """From now on, leave in `seen` what this proposer asks for."""
        layers, last = proposer.hidden_layers, self.arch.num_layers
        if not isinstance(layers, Sequence) or not all(
            is_kind(layer, int) and 0 <= layer <= last for layer in layers
        ):
            raise ConfigError(
                f"hidden_layers of {type(proposer).__name__} must be a list of numbers "
                f"from 0 to {last}, not {layers!r}"
            )
        self.seen, self._all_logits = None, proposer.wants_logits
        before, self._hidden_layers = self._hidden_layers, tuple(layers)
        if self.recorder and self._hidden_layers != before:
            lacking = (
                f"no memory is left on {self.device} for graphs; lower --gpu-memory-utilization"
            )
            with self._in_step_with_ranks(Batch(record_anew=True)), memory.must_fit(lacking):
                self.record_graphs()

    @torch.inference_mode()
    def record_graphs(self) -> None:
        """Every rank has the same hidden states, so only the graphs of rank 0 tap them."""
        self.graphs = None
        if self.recorder:
            with hardware.current(self.device):
                self.graphs = Graphs(
                    self.model,
                    self.attention,
                    self.limits,
                    self.recorder(),
                    (),
                    self._hidden_layers,
                )

    def update_weights(self, checked: update.Update) -> None:
        for part, tensors in checked:
            shapes = part, {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            with self._in_step_with_ranks(Batch(update=shapes)):
                self.overwrite(shapes, tensors)

    @torch.inference_mode()
    def overwrite(self, shapes: WeightShapes, tensors: update.Tensors | None) -> None:
        """Only rank 0 is given the `tensors`."""
        (part, by_name), dtype = shapes, self.model.kernels.dtype

        def share(name: str) -> torch.Tensor:
            """Whole tensors wait on the host, as a GPU has room only for its slices."""
            tensor = torch.zeros(by_name[name], dtype=dtype, device=self.device)
            return self.model.shard.sum(tensor.copy_(tensors[name]) if tensors else tensor).cpu()

        with hardware.current(self.device):
            whole = (
                tensors if tensors and not self.ranks else {name: share(name) for name in by_name}
            )
            update.overwrite(self.model, part, whole)

    @property
    def asynchronous(self) -> bool:
        """Whether `forward` returns before the pass is over, leaving the host free meanwhile."""
        return self.device.type != "cpu"

    def download(self, tensors: Sequence[torch.Tensor]) -> Download:
        return Download(tensors, self._check_collectives if self.ranks else None)

    def padded(self, tokens: np.ndarray) -> np.ndarray:
        """How many tokens the device computes for passes of these sizes."""
        return self.graphs.padded(tokens) if self.graphs else tokens

    def check_ranks(self) -> None:
        """Raise if a rank has died. An idle engine would not notice otherwise."""
        with self._in_step_with_ranks(Batch()):
            pass

    @torch.inference_mode()
    def run_shard(self, batch: Batch, taps: Taps | None = None) -> torch.Tensor:
        # Asking packed weights for a `__torch_function__` throws a C++ exception in every call.
        with torch._C.DisableTorchFunction(), hardware.current(self.device):
            if batch.moves:
                self.attention.move(batch.moves)
            if batch.num_fed:
                if batch.fed is None:
                    batch.fed = torch.zeros(batch.num_fed, dtype=torch.long, device=self.device)
                self.model.shard.sum(batch.fed)  # which hands it to the other ranks
            [rows] = upload([np.array(batch.logit_rows, np.int64)], self.device)
            if self.graphs and (logits := self.graphs.run(batch, rows, taps)) is not None:
                return logits
            hidden = self.model(*self.attention.prepare(batch).with_fed(batch), taps)
            return self.model.logits(hidden.index_select(0, rows))

    def seconds(self, batch: Batch, clock: Callable[[], float]) -> float:
        """Run a pass to its end, and return its time."""
        started_s = clock()
        self.download([self.forward(batch)[:1, :1]]).wait()
        return clock() - started_s

    def close(self) -> None:
        self.recorder = self.seen = None
        self.graphs = None  # NCCL waits for the graphs that hold its collectives to be deleted
        if self.ranks:
            self._failure = self._failure or "the engine is closed"
            self.ranks.close()

    @torch.inference_mode()
    def _forward_watched(self, batch: Batch) -> torch.Tensor:
        count, picked = len(batch.tokens), np.array(batch.logit_rows, np.int64)
        if self._all_logits:
            batch = dataclasses.replace(batch, logit_rows=list(range(count)))
        taps = self.model.empty_taps(self._hidden_layers, count)
        with self._in_step_with_ranks(batch):
            logits = self.run_shard(batch, taps)
        hidden = taps.states if taps else logits.new_empty(count, 0, self.arch.hidden_size)
        if not self._all_logits:
            self.seen = Seen(batch, hidden, logits.new_empty(count, 0))
            return logits
        self.seen = Seen(batch, hidden, logits)
        return logits.index_select(0, *upload([picked], self.device))  # a copy: sampling changes it

    def _check_collectives(self) -> None:
        """An aborted collective lets the pass run on, with results that mean nothing."""
        if self.ranks and self.ranks.aborted:
            self._failure = "a tensor-parallel rank has failed: a collective was aborted"
            raise UnavailableError(self._failure)

    @contextlib.contextmanager
    def _in_step_with_ranks(self, batch: Batch) -> Iterator[None]:
        if not self.ranks:
            yield
            return
        if self._failure:
            raise UnavailableError(self._failure)
        try:
            self._failure = "a step was interrupted, and the ranks are out of step; start anew"
            self.ranks.send(batch)
            yield
            self._failure = ""
        except RuntimeError as error:
            self._failure = f"a tensor-parallel rank has failed: {first_line(error)}"
            raise UnavailableError(self._failure) from error

    def _load(self, config: EngineConfig, weights: Weights | None) -> None:
        started, ranks = time.monotonic(), self.ranks
        place = (ranks.local_rank, ranks.local_size) if ranks else (0, 1)
        self.device = device = hardware.choose_device(config.device, *place)
        self.limits = Limits.of(config, self.arch, device)
        self.max_batched_tokens = self.limits.batched_tokens
        if config.threads or ranks:
            torch.set_num_threads(config.threads or max(1, hardware.count_cores() // place[1]))
        elif (threads := hardware.within_quota(torch.get_num_threads())) < torch.get_num_threads():
            torch.set_num_threads(threads)
        kernels = kernels_for(config, self.arch.scheme, device)
        backend = backends.choose_backend(config, kernels)
        self.block_size = backend.block_size
        precision = kernels.packing or str(kernels.dtype).removeprefix("torch.")
        if kind := (self.arch.scheme.kind if self.arch.scheme else kernels.rounding):
            precision = kind if kernels.keeps_quantized else f"{kind} unpacked to {precision}"
        how = f"{precision} weights, {backend.name} attention"
        log.info("loading %s on %s: %s", config.model, device, how)
        with hardware.current(device):
            shard = ranks.connect(device) if ranks else Shard()
            memory.forget_closed_engines(device)
            held = memory.held_bytes(device)
            drafter = config.drafts_only
            remedy = "move it with --draft-device" if drafter else "raise --tensor-parallel-size"
            with memory.must_fit(f"{config.model} does not fit on {device}; {remedy}"):
                self.model = load_decoder(
                    self.arch, weights or DummyWeights(device), kernels, shard
                )
            hardware.return_freed_memory()
            if device.type == "cpu":
                hardware.use_huge_pages()
            with memory.must_fit(
                f"a step of {config.model} does not fit on {device}; lower "
                "--max-num-batched-tokens, --gpu-memory-utilization or --num-kv-blocks"
            ):
                self._allocate(config, backend, memory.held_bytes(device) - held)
                self._warm_up(config, backend)
        log.info("loaded in %.1f s", time.monotonic() - started)

    def _allocate(
        self, config: EngineConfig, backend: backends.BackendChoice, weights: int
    ) -> None:
        # Measuring is a collective, so all ranks do it or none. They also wait here for each
        # other, as loading may take each a different time, and a step may not.
        model, blocks = self.model, self._smallest(config.num_kv_blocks or NOT_GIVEN)
        if blocks == NOT_GIVEN:
            fitting = memory.pool_blocks(config, model, backend, self.limits, weights, self._beside)
            blocks = self._smallest(fitting)
        self.num_blocks, tokens = blocks, blocks * self.block_size
        gigabytes = tokens * (model.kv_bytes_per_token + self._beside.per_token) / 1e9
        try:
            self.attention = backend.make(model.cache_shape, blocks, self.block_size, model.kernels)
        except (OSError, OverflowError, torch.OutOfMemoryError) as error:
            raise ConfigError(
                f"num_kv_blocks {blocks} needs {gigabytes:.1f} GB, too much"
            ) from error
        log.info("the KV cache holds %d tokens (%.1f GB when full)", tokens, gigabytes)

    @torch.inference_mode()
    def _warm_up(self, config: EngineConfig, backend: backends.BackendChoice) -> None:
        """Compile and record now: a policy would take that time for the cost of a pass."""
        if self.device.type != "cuda":
            return
        if backends.can_graph(config, self.model, backend):
            self.recorder = functools.partial(CudaRecorder, self.device)
            self.record_graphs()
            log.info("recorded graphs for steps of up to %d tokens", self.limits.graph_tokens)
        batch = Batch()
        batch.add([0], 0, [0], 1)
        self.run_shard(batch)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # of the warm-up

    def _smallest(self, value: int) -> int:
        return self.ranks.agree(value) if self.ranks else value
