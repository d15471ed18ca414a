"""The longer checks run seldom, so a change to what they use could break them unseen."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.long import scaling

ROOT = Path(__file__).parents[2]
TOOLS = "compare_peers demo divergence heavy_requests paper_workloads profile_step suite"
CHECKS = "check_clients check_structured fuzz_api load_test rollback_sweep scaling soak"
PROGRAMS = [f"tools/{name}.py" for name in TOOLS.split()]
PROGRAMS += [f"tests/long/{name}.py" for name in CHECKS.split()]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_explains_itself_without_running(program, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [program, "--help"])
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_path(str(ROOT / program), run_name="__main__")
    assert capsys.readouterr().out.startswith("usage: ")


def test_scaling_drives_the_engines_and_the_renderer(target, monkeypatch):
    events, render = [], scaling.CompletionRenderer.stream_pieces

    def recorded(renderer, results):
        for piece in render(renderer, results):
            events.append(piece)
            yield piece

    monkeypatch.setattr(scaling.CompletionRenderer, "stream_pieces", recorded)
    scaling.microseconds_per_token(target, prompt=8, output=12, queue=3)
    assert b"".join(events).count(b'"finish_reason":"length"') == 3
