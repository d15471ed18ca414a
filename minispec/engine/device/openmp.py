"""Keeps a process at one team of OpenMP threads, when PyTorch's work moves between threads."""

import ctypes
import sys

SOFT_PAUSE = 1  # omp_pause_soft


def dismiss_team() -> None:
    """End the calling thread's helpers. Its next parallel operator starts new ones.

    Each thread that has run such an operator keeps a team. Once the teams outnumber the cores,
    GNU's runtime has every helper sleep between operators, several hundred times in a pass.
    """
    if sys.platform == "linux" and hasattr(process := ctypes.CDLL(None), "omp_pause_resource_all"):
        process.omp_pause_resource_all(SOFT_PAUSE)
