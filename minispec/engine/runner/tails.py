"""Graphs for what follows a pass: a draw from its logits is dozens of small kernels."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from minispec.engine.device import hardware, transfer
from minispec.engine.runner.graphs import LOGIT_ROWS, Pass, Record
from minispec.engine.sampling.rows import Tail, eagerly

SIZES = [2**power for power in range(LOGIT_ROWS.bit_length())]


class Tails:
    """Runs a function of logits and of arrays with a row for each, from a graph if it has one."""

    def __init__(
        self, vocab_size: int, device: torch.device, recorder: Callable[[], Record] | None
    ) -> None:
        self._device = device
        self._record = recorder() if recorder else None
        self._logits = torch.zeros(LOGIT_ROWS if recorder else 0, vocab_size, device=device)
        self._graphs: dict[tuple[Tail, int], tuple[Pass, torch.Tensor]] = {}  # and their inputs
        self._results: dict[tuple[Tail, int], Sequence[torch.Tensor]] = {}

    @torch.inference_mode()
    def record(self, tail: Tail, examples: Sequence[np.ndarray]) -> None:
        """Here and now, so that no step pays for it. Equal tails share their graphs."""
        for size in reversed(SIZES) if self._record else ():
            assert self._record
            arrays = _padded(examples, size)
            inputs = transfer.pack(arrays, self._device).to(self._device)
            arguments = self._logits[:size], *transfer.unpack(inputs, arrays)
            forward = functools.partial(_keep, self._results, (tail, size), arguments)
            with hardware.current(self._device):
                self._graphs[tail, size] = self._record(forward), inputs

    def __call__(
        self, tail: Tail, logits: torch.Tensor, arrays: Sequence[np.ndarray]
    ) -> Sequence[torch.Tensor]:
        rows = len(logits)
        size = 1 << (rows - 1).bit_length()
        if (tail, size) not in self._graphs:
            return eagerly(tail, logits, arrays)
        replay, inputs = self._graphs[tail, size]
        self._logits[:rows].copy_(logits)
        inputs.copy_(transfer.pack(_padded(arrays, size), self._device), non_blocking=True)
        with hardware.current(self._device):
            replay()
        # The graphs share their memory, so any other may overwrite these.
        return [result[:rows].clone() for result in self._results[tail, size]]


def _keep(
    results: dict[tuple[Tail, int], Sequence[torch.Tensor]],
    key: tuple[Tail, int],
    arguments: Sequence[torch.Tensor],
) -> None:
    results[key] = key[0](*arguments)


def _padded(arrays: Sequence[np.ndarray], rows: int) -> list[np.ndarray]:
    return [np.resize(array, (rows, *array.shape[1:])) for array in arrays]
