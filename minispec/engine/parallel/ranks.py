"""The processes of a tensor-parallel engine: how they find each other, and follow rank 0.

Only rank 0 schedules, reads a clock or talks to the outside. The others run what it broadcasts.
"""

import contextlib
import os
import shutil
import time
from array import array
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
import torch.distributed as dist

from minispec.api.drafts import MAX_TREE_NODES
from minispec.api.errors import ConfigError, MinispecError, first_line
from minispec.config import EngineConfig
from minispec.engine.batch import Batch, Move, Span, View, WeightShapes
from minispec.engine.children import Child, scratch_folder
from minispec.engine.parallel.shard import Shard

STEP_TIMEOUT = timedelta(seconds=120)  # for a frozen rank; gloo notices a killed one at once
NO_TIMEOUT = timedelta(days=365)  # for downloads, loading, and an idle engine's next batch
JOIN_TIMEOUT_S = 1800  # for the followers, which join before they do anything slow
STOP = -1
FOLLOWER = "minispec.engine.runner.follower:follow_parent"
ENDED = "a tensor-parallel rank ended while starting"

# MessagePack has no arrays, and no integers beyond 64 bits: blocks and masks travel as bytes.
WireSpan = tuple[int, int, bytes, list[tuple[int, int, bytes]]]
WireBatch = tuple[list[int], list[WireSpan], list[int], list[Move], bool, WeightShapes | None, int]


def encode(batch: Batch) -> bytes:
    spans = []
    for span in batch.spans:
        views = [
            (position, prefix, extra.to_bytes(MAX_TREE_NODES // 8))
            for position, prefix, extra in span.views or ()
        ]
        spans.append((span.start, span.end, array("i", span.blocks).tobytes(), views))
    rest = batch.logit_rows, batch.moves, batch.record_anew, batch.update, batch.num_fed
    return msgspec.msgpack.encode((batch.tokens, spans, *rest))


def decode(data: bytes | bytearray) -> Batch:
    tokens, spans, rows, moves, anew, update, num_fed = msgspec.msgpack.decode(data, type=WireBatch)
    batch = Batch(tokens, [], rows, moves, anew, update, num_fed)
    for start, end, blocks, sent in spans:
        views = [View(position, prefix, int.from_bytes(extra)) for position, prefix, extra in sent]
        batch.spans.append(Span(start, end, array("i", blocks), views or None))
    return batch


def launched_rank(size: int) -> int | None:
    """This process's rank, if `torchrun` started it as one of a tensor-parallel group."""
    if size == 1 or "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
        return None
    if (world := int(os.environ["WORLD_SIZE"])) != size:
        raise ConfigError(f"tensor_parallel_size is {size}, but torchrun started {world} ranks")
    return int(os.environ["RANK"])


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # of the store or of gloo
        raise MinispecError(f"{ENDED}, or cannot be reached: {first_line(error)}") from error


class Ranks:
    """Uses process groups of its own, never torch's default one, so that engines can coexist."""

    def __init__(self, store: Any, rank: int, size: int, local: tuple[int, int], loopback: bool):
        self.rank = rank
        self.size = size
        self.local_rank, self.local_size = local
        self._store = store
        self._loopback = loopback
        self._children: list[Child] = []
        self._folder: Path | None = None
        self._control: Any = None
        self._nccl: Any = None

    @classmethod
    def form(cls, config: EngineConfig) -> Self:
        """Join the ranks that `torchrun` started, or else start them."""
        size = config.tensor_parallel_size
        if (rank := launched_rank(size)) is not None:
            store, _, _ = next(dist.rendezvous("env://"))
            local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            ranks = cls(dist.PrefixStore("minispec", store), rank, size, local, loopback=False)
            ranks.join()
            return ranks
        folder = scratch_folder()
        file = folder / "store"
        ranks = cls.beside(file, 0, size)
        ranks._folder = folder
        ranks._children = [
            Child(FOLLOWER, [file], settings=vars(config), rank=rank, store=str(file))
            for rank in range(1, size)
        ]
        return ranks

    @classmethod
    def beside(cls, store: Path, rank: int, size: int) -> Self:
        """One of the ranks on a single machine. They meet in a file, and take free ports."""
        return cls(dist.FileStore(str(store), -1), rank, size, (rank, size), loopback=True)

    def join(self) -> None:
        """Meet the others. From then on a rank's death is noticed, so waits need no limit.

        Rank 0 may come late, as it reads the tokenizer and a draft head first. Its death takes the
        store with it, or its children.
        """
        deadline_s = time.monotonic() + JOIN_TIMEOUT_S
        with _starting():
            self._store.set(f"here/{self.rank}", "")
            while absent := [r for r in range(self.size) if not self._store.check([f"here/{r}"])]:
                if any(child.process.poll() is not None for child in self._children):
                    raise MinispecError(ENDED)
                if self.rank == 0 and time.monotonic() > deadline_s:
                    raise MinispecError(
                        f"tensor-parallel rank {absent[0]} has not joined in {JOIN_TIMEOUT_S} s"
                    )
                time.sleep(0.05)
            self._control = self._gloo("control")

    def connect(self, device: torch.device) -> Shard:
        if self._control is None:
            self.join()
        self.agree(0)  # forming a group has a time limit, and another rank may still be downloading
        if device.type == "cpu":
            with _starting():
                return Shard(self.rank, self.size, self._gloo("tensors"))
        nccl: Any = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 (CPU builds lack it)
        options = nccl.Options()
        options._timeout = STEP_TIMEOUT
        # When a rank is lost, abort the collectives and leave the process alive to report it.
        # PyTorch's default, and the value that `torchrun` sets, both end the process.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        self._nccl = nccl(dist.PrefixStore("tensors", self._store), self.rank, self.size, options)
        return Shard(self.rank, self.size, self._nccl)

    @property
    def aborted(self) -> bool:
        """Whether NCCL has given up on a collective. gloo raises instead."""
        return self._nccl is not None and self._nccl.get_error().name != "SUCCESS"

    def agree(self, value: int) -> int:
        """`smallest`, while the ranks start."""
        with _starting():
            if (least := self.smallest(value)) == STOP:
                raise MinispecError(ENDED)
        return least

    def smallest(self, value: int, timeout: timedelta = NO_TIMEOUT) -> int:
        """The least of all ranks' values. Every rank waits here for the others."""
        tensor, options = torch.tensor([value]), dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp.MIN, timeout  # type: ignore[assignment]
        self._control.allreduce([tensor], options).wait()
        return int(tensor)

    def send(self, batch: Batch) -> None:
        """An empty batch only checks that every rank is alive."""
        data = torch.frombuffer(bytearray(encode(batch)), dtype=torch.uint8)
        self.smallest(len(data), STEP_TIMEOUT)
        self._control.broadcast(data, 0).wait()

    def receive(self) -> Batch | None:
        """None once rank 0 has closed."""
        if (length := self.smallest(2**62)) == STOP:
            return None
        data = bytearray(length)
        self._control.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0).wait()
        return decode(data)

    def close(self) -> None:
        if self._control and not self._children and self.rank == 0:
            with contextlib.suppress(RuntimeError):  # a rank is dead; the rest end when we do
                self.smallest(STOP, timedelta(seconds=2))
        for child in self._children:
            child.close()
        if self._nccl is not None:
            self._nccl.abort()  # a shutdown would wait for ranks that may be gone
        self._control = self._store = self._nccl = None
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _gloo(self, name: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        store = dist.PrefixStore(name, self._store)
        if not self._loopback:  # on the interface that GLOO_SOCKET_IFNAME or the host's name gives
            return gloo(store, self.rank, self.size, STEP_TIMEOUT)
        options = gloo._Options()
        options._devices, options._timeout = (
            [gloo.create_device(hostname="127.0.0.1")],
            STEP_TIMEOUT,
        )
        return gloo(store, self.rank, self.size, options)
