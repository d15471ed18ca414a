"""A researcher's comparison: arguments, lists, categories, and the figure that ranks methods."""

import json
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure

from minispec.api.errors import ConfigError
from minispec.bench import plots
from minispec.bench.loads import Load, parse_loads
from minispec.bench.methods import Method, split_methods
from minispec.bench.rig import Rig
from minispec.bench.steady import partway
from minispec.spec.policy.builtin import make_policy
from tests.bench.test_run import ROOT, checked, finished
from tests.bench.test_text import cells_of

CONFIGS = ROOT / "tools" / "configs"
SHY = "tests.bench.ideas:Every(passes=4, drafts=3)"
STEADY = "tests.bench.ideas:Every(passes=1,drafts=1,num_speculative_tokens=5)"
MEMORY = "tests.bench.ideas:Memory"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One stream on a simulated card, whose model has no tokenizer. Answers have 1 + 84 tokens."""
    folder = tmp_path_factory.mktemp("run")
    questions = [{"category": name, "turns": [f"On {name}"]} for name in ("qa", "a|b", "qa")]
    (folder / "questions.json").write_text(json.dumps(questions))
    flags = ["--model", CONFIGS / "Qwen3-0.6B", "--gpu=h200", "--num-prompts=3", "--max-tokens=85"]
    flags += ["--dataset", folder / "questions.json", f"--methods=plain,{SHY},{STEADY},{MEMORY}"]
    finished("run", *flags, "--output", folder)
    rows = {row["method"]: row for row in json.loads((folder / "results.json").read_text())["runs"]}
    tables = map(cells_of, (folder / "results.md").read_text().split("\n\n"))
    return SimpleNamespace(folder=folder, rows=rows, tables=list(tables))


def test_a_shy_proposer_has_the_longer_accepted_length_but_ranks_lower(run, tmp_path, monkeypatch):
    keys = ("accepted_length", "tokens_per_pass", "drafted_share")
    figures = {name: [row[key] for key in keys] for name, row in run.rows.items()}
    assert (figures[SHY], figures[STEADY]) == ([4, 7 / 4, 1 / 4], [2, 2, 1])
    assert figures["plain"] == [1, 1, 0] and run.rows["plain"]["simulated"]
    titles, *lines = run.tables[0]
    assert titles.index("tokens a pass") < titles.index("output tok/s")
    assert [line[titles.index("tokens a pass")] for line in lines[:3]] == ["1.00", "1.75", "2.00"]

    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    plots.plot_results([run.rows[SHY], run.rows[STEADY]], tmp_path)
    assert [bar.get_width() for bar in drawn[0].axes[0].patches] == [7 / 4, 2]
    assert [line.get_ydata()[0] for line in drawn[-1].axes[0].lines] == [1 / 4, 1]


def test_a_proposer_lasts_for_the_run_and_results_come_by_category(run):
    # After the warm-up, it gains 2, 3 and 4 tokens a pass in the three answers.
    row = run.rows[MEMORY]
    assert row["tokens_per_pass"] == 3 * 84 / (42 + 28 + 21)
    gains = {name: each["tokens_per_pass"] for name, each in row["categories"].items()}
    assert gains == {"qa": 2 * 84 / (42 + 21), "a|b": 3}
    titles, *lines = run.tables[1]
    shown = [dict(zip(titles, line, strict=True)) for line in lines]
    assert [line["category"] for line in shown] == ["qa"] * 4 + ["a|b"] * 4
    assert (shown[0]["speed-up"], shown[-1]["tokens a pass"]) == ("1.00×", "3.00")


def test_plots_are_also_saved_as_pdf(run):
    for name in ("throughput", "latency", "acceptance", f"timeline-{MEMORY}"):
        content = (run.folder / f"{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF") and b"/Type3" not in content


def test_commas_and_ats_within_arguments_split_nothing():
    picky = """tests.bench.ideas:Picky(threshold=["),@", 'a,(', (1, -2.5)], tree_nodes=4)"""
    names = ["plain", f"{picky}@it's/a(1)@b", "hybrid"]
    assert split_methods(" ,".join(names)) == names
    method = Method.parse(names[1])
    assert (method.model, method.changes) == ("it's/a(1)@b", {"tree_nodes": 4})
    assert make_policy(method.policy).threshold == ["),@", "a,(", (1, -2.5)]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("hybrid(tree_nodes=open('made', 'w'))", "give it a literal"),
        ("hybrid(3)", "name each once"),
        ("hybrid(**{'tree_nodes': 3})", "name each once"),
        ("hybrid(tree_nodes=3, tree_nodes=4)", "name each once"),
        ("hybrid(tree_nodes=3", "cannot read the arguments"),
        ("hybrid()(tree_nodes=3)", "cannot read the arguments"),
        ("hybrid(tree_node=3)", "the method hybrid.*did you mean 'tree_nodes'"),
        ("hybrid(context_keep_ratio=2)", "context_keep_ratio must be"),
        ("hybrid(trace='file')", "cannot set trace"),
        ("plain(tree_nodes=3)", "cannot set tree_nodes"),
        ("tests.bench.ideas:Every(passes=1, draft=2)", "Every: TypeError.*'drafts?'"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(tmp_path, monkeypatch, method, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        checked(tmp_path, f"--methods={method}", "--draft-model=D")
    assert not list(tmp_path.iterdir())


def test_a_sweep_starts_a_drafter_only_for_what_changes_the_drafter(tmp_path, monkeypatch):
    commands, calls = [], []
    server = SimpleNamespace(url="", cause_of_death=None, pin=id, wait_until_healthy=dict)
    server.call = lambda route, body: calls.append(body["speculative"])
    monkeypatch.setattr(Rig, "start", lambda _, name, words, __: commands.append(words) or server)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    sweep = "hybrid,hybrid(num_speculative_tokens=5),hybrid(context_keep_ratio=0.1)"
    flags = ["--draft-model", str(CONFIGS / "Qwen3-0.6B"), "--gpu=h200", f"--methods={sweep}"]
    benchmark = checked(tmp_path, *flags)
    with benchmark.rig() as rig:
        for contender in benchmark.contenders(rig):
            contender.prepare()
    _, whole, cut = commands
    assert "--context-keep-ratio=0.1" in set(cut) - set(whole) and "--simulated-gpu=h200" in whole
    assert "--gpu-memory-utilization=0.08" not in whole, "it has a card of its own"
    assert [each["num_speculative_tokens"] for each in calls] == [None, 5, None]
    assert calls[0]["listen"] == calls[1]["listen"] != calls[2]["listen"]


@pytest.mark.parametrize(
    ("texts", "loads"),
    [
        ((None, None, None), [(1, None, None)]),
        (("32,64,64", "8,16,32", None), [(32, 8, None), (64, 16, None), (64, 32, None)]),
        (("1,4", "2", None), [(1, 2, None), (4, 2, None)]),
        ((None, "0.5,2", None), [(None, 0.5, None), (None, 2, None)]),
        (("8,8", None, "0,2"), [(8, None, None), (8, None, 2)]),
    ],
)
def test_lists_of_loads(texts, loads):
    assert parse_loads(*texts) == [Load(*each) for each in loads]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--concurrency=1,2,3 --request-rate=1,2", "go in pairs"),
        ("--request-rate=0", "greater than 0"),
        ("--request-rate=nan", "--request-rate takes numbers"),
        ("--drafter-request-rate=1,-2", "--drafter-request-rate takes numbers"),
        ("--gpu=h200 --target-ms=1", "both price a pass"),
        ("--seconds=5", "--seconds needs a simulated device"),
        ("--gpu=h200 --seconds=5 --request-rate=1", "takes no --request-rate"),
        ("--shared-prefix-len=8", "is for random prompts"),
    ],
)
def test_a_mistake_in_the_load_names_its_flag(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        checked(tmp_path, "--methods=plain", *flags.split())


def test_a_steady_state_begins_with_the_requests_that_fit_spread_over_an_answer(tmp_path):
    flags = ["--dataset=random", "--input-len=30", "--shared-prefix-len=20", "--max-tokens=40"]
    bodies = checked(tmp_path, "--methods=plain", *flags).bodies["random"]
    first = partway(bodies, clients=6, pool_tokens=20 + 4 * (10 + 20))
    assert [(len(b["prompt"]), b["max_tokens"]) for b in first] == [
        (60, 10),
        (50, 20),
        (40, 30),
        (30, 40),
    ]


def test_a_turn_inherits_no_prompt_from_a_request_that_outlasts_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    flags = ["--model", str(CONFIGS / "Qwen3-0.6B"), "--gpu=h200", "--methods=plain"]
    body = {"prompt": list(range(100)), "max_tokens": 1000, "ignore_eos": True}
    with checked(tmp_path, *flags).rig() as rig:
        contender, http = rig.contender("plain"), rig.target.http
        rig.wait_until_healthy()

        def cached():
            usage = http.post("/v1/completions", json=body | {"max_tokens": 1}).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as late:
            next(lines := late.iter_lines())
            contender.prepare()
            lines.close()
        assert (cached(), cached()) == (0, 96)
