"""One rank's share of a tensor-parallel model, and the two collectives that join the shares."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Shard:
    """The default is the whole model."""

    rank: int = 0
    size: int = 1
    group: Any = None  # a gloo or NCCL process group

    def part(self, count: int, unit: int = 1) -> slice:
        """This rank's rows, of `count` units. With fewer units than ranks, ranks share a unit."""
        first = self.rank * count // self.size
        return slice(first * unit, max(first + 1, (self.rank + 1) * count // self.size) * unit)

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            self.group.allreduce([partial]).wait()
        return partial

    def join(self, columns: torch.Tensor, count: int) -> torch.Tensor:
        """[rows, count], from each rank's `part(count)` of the columns."""
        if self.size == 1 or not len(columns):
            return columns if self.size == 1 else columns.new_empty(0, count)
        padded = torch.nn.functional.pad(columns, (0, -(-count // self.size) - columns.shape[1]))
        gathered = [torch.empty_like(padded) for _ in range(self.size)]
        self.group.allgather([gathered], [padded.contiguous()]).wait()
        parts = [Shard(rank, self.size).part(count) for rank in range(self.size)]
        return torch.cat(
            [t[:, : p.stop - p.start] for t, p in zip(gathered, parts, strict=True)], 1
        )
