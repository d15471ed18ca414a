"""Keeps Python's garbage collector out of a GPU's steps. The settings are the whole process's."""

import gc
from collections.abc import Callable

YOUNG_OBJECTS = 20_000  # a step of 128 requests makes and frees several thousand


def calm() -> Callable[[], None]:
    """A full collection of torch's and transformers' objects would take as long as ten passes.

    Returns the function that undoes this.
    """
    young, *older = gc.get_threshold()
    raised = 0 < young < YOUNG_OBJECTS
    gc.freeze()
    if raised:
        gc.set_threshold(YOUNG_OBJECTS, *older)

    def restore() -> None:
        gc.unfreeze()
        if raised:
            gc.set_threshold(young, *older)

    return restore
