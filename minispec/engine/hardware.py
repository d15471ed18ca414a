"""What the machine offers: devices, cores and memory."""

import ctypes
import os
import re
import sys
from pathlib import Path

import psutil
import torch

from minispec.errors import ConfigError

MADV_COLLAPSE = 25


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"device {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


def split_cores() -> tuple[int, int]:
    """Threads for a target and for a drafter that share this machine's cores.

    If each took all the cores, their threads would spin against each other while both run.
    """
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(usable, max(2, psutil.cpu_count(logical=False) or usable))
    drafter = max(1, cores // 4)
    return max(1, cores - drafter), drafter


def available_memory() -> int:
    """Bytes of RAM that this process could still use, within its container's limit."""
    available = int(psutil.virtual_memory().available)
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(file).is_file() and (limit := Path(file).read_text().strip()).isdecimal():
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
