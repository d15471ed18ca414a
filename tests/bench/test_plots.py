"""The timeline of a live server's trace, measured on the drawn figure."""

import itertools

import pytest
from matplotlib.figure import Figure

from minispec.bench.plots import plot_timeline
from minispec.bench.timeline import Timeline
from minispec.bench.traces import TracedRound

PASS_S, STEP_S = 0.02, 0.003


def live_rounds(start_s=100.0, **fields):
    """Three bursts of 1, 128 and 3 requests, with a long prompt each, and pauses between."""
    rounds, now_s = [], start_s
    for batch in (1, 128, 3):
        for index in range(10):
            prompt, waits = index == 0, index % 3 == 1
            steps = [(now_s + STEP_S * n, STEP_S) for n in (1, 2, 3)] if waits else []
            wait_s, verify_s = STEP_S * len(steps), 2.0 if prompt else PASS_S
            drafted = [0 if prompt or index == 5 else 3] * batch
            accepted = [min(count, index % 4) for count in drafted]
            shape = prompt, 4 * batch, drafted, accepted, steps
            rounds.append(
                TracedRound(1, now_s + wait_s, verify_s, wait_s, "mode", *shape, **fields)
            )
            now_s = rounds[-1].end_s
        now_s += 60
    return rounds


def drawn(rounds, tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    plot_timeline(rounds, tmp_path / "timeline.png")
    figures[0].draw_without_rendering()
    return figures[0]


@pytest.mark.parametrize("fields", [{}, {"rollback_ratio": 0.4}], ids=["standalone", "remote"])
def test_a_live_servers_trace_is_readable(fields, tmp_path, monkeypatch):
    figure = drawn(live_rounds(**fields), tmp_path, monkeypatch)
    (lanes, below), [legend] = figure.axes, figure.legends

    box = legend.get_window_extent()
    assert (
        len(legend.texts) == 8 and figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1)
    )
    assert not any(box.overlaps(axes.get_tightbbox()) for axes in figure.axes)

    labels = [text.get_text() for text in lanes.texts]
    assert len(labels) > 20 and (labels.count("idle 60 s"), labels.count("2 s")) == (2, 3)
    boxes = [text.get_window_extent() for text in lanes.texts]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))

    assert below.get_xlim()[1] < 1.5 * 27 * (PASS_S + STEP_S), "the rounds fill most of it"
    values = set(below.lines[0].get_ydata())
    assert values == ({0.4} if fields else {1, 2, 3, 4})


def test_a_trace_of_two_runs_goes_forward_though_the_clock_went_back():
    timeline = Timeline(live_rounds(5000.0) + live_rounds(7.0))
    decoding = [each for each in timeline.rounds if not each.prefill]
    spans = [timeline.span(each.start_s, each.verify_s) for each in decoding]
    assert [width for _, width in spans] == pytest.approx([PASS_S] * 54) and spans == sorted(spans)


def test_a_lone_prompt_can_be_drawn(tmp_path, monkeypatch):
    chunk = TracedRound(1, 5.0, 2.0, 0.0, "plain", True, 512, [], [], [])
    assert drawn([chunk], tmp_path, monkeypatch).axes[1].get_xlim() == (0, 2)
