"""Forms of output for the tiny models, and a way to compile them in simulated time."""

import contextlib
from concurrent.futures import Executor, Future
from unittest import mock

from minispec.engine.text.grammar_trial import TrialProcess
from minispec.spec.drafter import guide

SCHEMA = {
    "type": "object",
    "properties": {
        "there": {"enum": ["in", "inner", "né"]},
        "n": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["there", "n"],
    "additionalProperties": False,
}
FORMS = [
    {"json": SCHEMA, "disable_any_whitespace": True},
    {"json": SCHEMA},
    {"regex": r"([a-t]{1,3} and then ){1,3}\d+"},
    {"grammar": 'start: item+ <turn> "over"\nitem: "(" item* ")" | /[a-h]/'},
]


class AtOnce(Executor):
    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


@contextlib.contextmanager
def compiled_at_once():
    """For engines made within it: no thread and no child process, so that a run repeats."""
    with (
        mock.patch.object(TrialProcess, "run", lambda _, source: source),
        mock.patch.object(guide, "ThreadPoolExecutor", AtOnce),
    ):
        yield
