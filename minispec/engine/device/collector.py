"""Keeps Python's garbage collector out of a GPU's steps. The settings are the whole process's."""

import gc

YOUNG_OBJECTS = 20_000  # a step of 128 requests makes and frees several thousand


def calm() -> None:
    """A full collection of torch's and transformers' objects would take as long as ten passes."""
    gc.freeze()
    young, *older = gc.get_threshold()
    if 0 < young < YOUNG_OBJECTS:
        gc.set_threshold(YOUNG_OBJECTS, *older)


def resume() -> None:
    """Let what was frozen be collected, such as the engine that has just closed."""
    gc.unfreeze()
