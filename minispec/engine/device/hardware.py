"""What the machine offers: devices, cores and memory."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from minispec.api.errors import ConfigError

MADV_COLLAPSE = 25
CGROUP = Path("/sys/fs/cgroup")  # in a container, its own


class Gpu(NamedTuple):
    """What the kernels are fitted to. The defaults, an H100's, stand in on other devices."""

    major: int = 9  # of the compute capability
    processors: int = 132


def choose_device(name: str, rank: int = 0, ranks: int = 1) -> torch.device:
    """The `ranks` on this machine take consecutive GPUs, from the named one on."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    first, count = int(match[1] or 0), torch.cuda.device_count()
    if first + ranks > count:
        raise ConfigError(f"device {name} needs {first + ranks} GPUs, and PyTorch sees {count}")
    return torch.device("cuda", first + rank)


def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu()
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.major, properties.multi_processor_count)


def current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a GPU this thread's current one, as graphs and NCCL expect."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def count_cores() -> int:
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return within_quota(min(usable, max(2, psutil.cpu_count(logical=False) or usable)))


def within_quota(threads: int) -> int:
    """A container sees all the host's cores, but is paused once it has used its share of time."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((CGROUP / name).read_text() for name in names).split()
            if quota.isdecimal():  # not max, or -1
                return max(1, min(threads, int(quota) // int(period)))
    return threads


def split_cores(target_ranks: int = 1, drafter_ranks: int = 1) -> tuple[int, int]:
    """Threads for each rank of a target and of a drafter that share this machine's cores.

    If each took all the cores, their threads would spin against each other while both run.
    """
    drafter = max(1, count_cores() // 4)
    return max(1, (count_cores() - drafter) // target_ranks), max(1, drafter // drafter_ranks)


def available_memory() -> int:
    """Bytes of RAM that this process could still use, within its container's limit."""
    available = int(psutil.virtual_memory().available)
    for file in (CGROUP / "memory.max", CGROUP / "memory/memory.limit_in_bytes"):
        if file.is_file() and (limit := file.read_text().strip()).isdecimal():
            available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def return_freed_memory() -> None:
    """Packing frees a copy of every weight, and glibc would keep those pages."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def use_huge_pages() -> None:
    """Ask Linux (6.1 and later) to back the loaded weights with 2 MB pages.

    Decoding streams through all the weights once a step, and with 4 kB pages much of that time
    goes to TLB misses. The packed weights' addresses are private to FBGEMM, so this takes every
    large anonymous mapping that is already resident. A refusal costs only the speed.
    """
    if sys.platform != "linux" or not (smaps := Path("/proc/self/smaps")).is_file():
        return
    madvise = ctypes.CDLL(None).madvise
    mapping = r"^(\w+)-(\w+) rw-p \S+ \S+ 0 *(?:\[heap\])?\n(?:.*\n)*?Rss: +(\d+)"
    for low, high, resident_kb in re.findall(mapping, smaps.read_text(errors="replace"), re.M):
        start, size = int(low, 16), int(high, 16) - int(low, 16)
        if size >= 2**24 and int(resident_kb) * 1024 >= 0.75 * size:
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), MADV_COLLAPSE)
