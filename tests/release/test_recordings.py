"""Messages, a trace and results that the release recorded are still read whole."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from minispec.bench import plots, report
from minispec.bench.traces import read_trace
from minispec.net import messages

RECORDED = Path(__file__).parents[1] / "fixtures" / "v1"
TRACE = RECORDED / "trace-hybrid.jsonl"
FRAMES = {path.stem: path.read_bytes() for path in (RECORDED / "messages").iterdir()}

HELLO = {"tokenizer": "714b1586320230a0", "vocab_size": 264, "max_model_len": 1024}
GREEDY = {
    "prompt_len": 4,
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "min_tokens": 0,
    "end_tokens": [],
    "noise_key": None,
}


def update(session, number, keep, append, ahead, **rest):
    fields = {"session": session, "round": number, "keep": keep, "append": append, "ahead": ahead}
    return fields | {"settings": None, "verifying": None} | rest


def opening(session, **settings):
    first = update(session, 1, 0, [7, 8, 9, 10], 4, settings=GREEDY | settings)
    return {"updates": [first], "release": []}


def reply(session, number, start=0, guesses=(), **rest):
    fields = {"session": session, "round": number, "start": start, "guesses": list(guesses)}
    return fields | {"status": "drafts", "branches": []} | rest


def guess(token, confidence, q_ids=(), q_probs=()):
    q = {"q_ids": list(q_ids), "q_probs": list(q_probs)}
    return {"token": token, "confidence": confidence, **q}


EXPECTED = {
    "hello-target": HELLO | {"load": 0},
    "hello-drafter": HELLO | {"load": 1},
    "goodbye": {"refusal": ""},
    "goodbye-refusal": {
        "refusal": "the tokenizers differ ('a2a3320cba1e6253', '714b1586320230a0')"
    },
    "updates-greedy": opening(0) | {"bottleneck": False},
    "updates-seeded": opening(1, temperature=0.8, noise_key=3146671360287862740),
    "updates-unseeded": opening(2, temperature=0.6, top_k=3),
    "updates-settings": opening(
        3,
        temperature=0.7,
        top_k=20,
        top_p=0.95,
        min_p=0.05,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        repetition_penalty=1.1,
        logit_bias={10: 2.5, 200: -100},
        min_tokens=4,
        end_tokens=[1],
    ),
    "updates-batch": {
        "updates": [update(5, 5, 7, [82], 4), update(6, 5, 7, [68], 4)],
        "release": [7, 8, 9, 10],
    },
    "updates-release": {"updates": [], "release": [0], "bottleneck": True},
    "updates-verifying": {"updates": [update(0, 4, 6, [], 5, verifying=1)]},
    "replies-greedy": {
        "replies": [reply(0, 2, 5, [guess(38, 0.289499), guess(82, 0.204421)])],
        "step_s": 0.001574,
    },
    "replies-seeded": {"replies": [reply(1, 3, 6, [guess(28, 0.532371), guess(82, 0.441595)])]},
    "replies-unseeded": {
        "replies": [
            reply(
                2,
                2,
                5,
                [
                    guess(38, 0.685862, [38, 72, 66], [0.685862, 0.184772, 0.129365]),
                    guess(12, 0.475541, [82, 12, 119], [0.475541, 0.302574, 0.221886]),
                ],
            )
        ]
    },
    "replies-branches": {
        "replies": [
            reply(
                0,
                4,
                6,
                [{"token": token} for token in (82, 166, 126, 253)],
                branches=[{"at": 0, "guesses": [guess(12, 0.5), guess(126, 0.833583)]}],
            )
        ]
    },
    "replies-reading": {"replies": [reply(4, 1, 200, status="reading")]},
    "replies-refusals": {
        "replies": [
            *(reply(session, 1, status="full") for session in (7, 8, 9, 10)),
            *(reply(session, 2, status="resync") for session in (7, 8, 9, 10)),
            reply(5, 2, 5, [{"token": 3, "confidence": 0.290097}]),
            reply(6, 2, 5, [{"token": 82, "confidence": 0.854343}]),
        ]
    },
}


def assert_has(decoded, expected):
    """The keys of `expected` name attributes, so later releases are free to add others."""
    if isinstance(expected, list):
        for pair in zip(decoded, expected, strict=True):
            assert_has(*pair)
    elif isinstance(expected, dict) and not isinstance(decoded, dict):
        for name, value in expected.items():
            assert_has(getattr(decoded, name), value)
    elif isinstance(expected, float):
        assert decoded == pytest.approx(expected, abs=1e-6)
    else:
        assert decoded == expected


def bench(*arguments):
    command = [sys.executable, "-m", "minispec.bench", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.parametrize("name", sorted(FRAMES.keys() | EXPECTED.keys()))
def test_a_message_is_decoded(name):
    sender, message = messages.decode(FRAMES[name])
    assert sender == msgspec.msgpack.decode(FRAMES[name])[1]
    assert type(message).__name__.lower() == name.partition("-")[0]
    assert_has(message, EXPECTED[name])


@pytest.mark.parametrize("name", sorted(name for name in FRAMES if name.startswith("replies")))
def test_guesses_keep_every_bit_of_their_probabilities(name):
    """Rejection sampling is exact only with the very q that a guess was drawn from."""
    _, _, body = msgspec.msgpack.decode(FRAMES[name])
    _, message = messages.decode(FRAMES[name])
    for decoded, recorded in zip(message.replies, body["replies"], strict=True):
        guesses = [[g.token, list(g.q_ids), list(g.q_probs), g.confidence] for g in decoded.guesses]
        assert guesses == recorded.get("guesses", [])


def test_the_trace_is_read():
    rounds = read_trace(TRACE)
    for each, line in zip(rounds, TRACE.read_text().splitlines(), strict=True):
        assert_has(each, json.loads(line))
    assert len(rounds) == 18
    assert (rounds[10].mode, rounds[10].drafted, rounds[10].accepted) == (
        "conservative",
        [3, 3],
        [0, 3],
    )


def test_plot_takes_the_trace(tmp_path):
    bench("plot", TRACE, "--output", tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_plan_takes_its_costs_from_the_trace():
    output = bench("plan", "--trace", TRACE, "--methods=plain,standalone,hybrid", "--json")
    speeds = {row["method"]: row["output_tokens_per_s"] for row in json.loads(output)["predicted"]}
    # The release predicts the same from this trace.
    assert (speeds["plain"], speeds["standalone"]) == pytest.approx((609.54, 499.07), abs=0.01)
    assert speeds["hybrid"] > 0


def test_the_results_make_a_table_and_plots(tmp_path):
    results = json.loads((RECORDED / "results.json").read_text())
    assert results["version"] == report.VERSION and not report.is_simulated(RECORDED)
    titles, _, _, hybrid = (
        [cell.strip() for cell in line.split("|")]
        for line in report.table(results["runs"], report.COLUMNS).splitlines()
    )
    cells = dict(zip(titles, hybrid, strict=True))
    shown = ("method", "devices", "output tok/s", "accepted length", "rollbacks", "same text")
    assert [cells[title] for title in shown] == ["hybrid", "1+1", "295.95", "2.33", "0.68", "100%"]
    plots.plot_results(results["runs"], tmp_path)
    assert {path.name for path in tmp_path.glob("*.png")} == {"throughput.png", "latency.png"}
