"""Prompt files, as data sets publish them and as editors save them."""

import json

import pytest

from minispec import ConfigError
from minispec.bench.datasets import read_rows
from minispec.bench.workloads import Workload

ASK = "Wie spät ist es?\u2028😀"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": ASK}]
CHOICES = {f"choice_{letter}": letter * 2 for letter in "ABCD"}
ROWS = [
    ({"question": ASK, "answer": "#### 4"}, ASK),
    ({"problem": ASK, "solution": "…", "level": 3}, ASK),
    ({"conversations": [{"from": "gpt", "value": "Hi"}, {"from": "human", "value": ASK}]}, ASK),
    ({"conversations": [{"from": " Human ", "value": ASK}]}, ASK),
    ({"conversations": [{"from": "gpt", "value": "Hi"}]}, None),
    ({"conversations": []}, None),
    ({"context": "Text", "input": ASK, "answers": []}, f"Text\n\n{ASK}"),
    ({"context": "Text", "input": ""}, "Text"),
    (
        {"context": "Text", "question": "Q", **CHOICES},
        "Text\n\nQ\n\n(A) AA\n(B) BB\n(C) CC\n(D) DD",
    ),
    ({"prompt": json.dumps(CHAT), "answer": "…"}, CHAT),
    ({"turns": [ASK, "And then?"], "category": "qa"}, ASK),
    ({"Prompt": "[1, 2] is a list"}, "[1, 2] is a list"),
    ({"prompt": "42"}, "42"),
    ({"MESSAGES": [*CHAT, {"Role": "assistant", "Content": "Noon."}]}, CHAT),
]


def read(tmp_path, content, name="prompts.jsonl", encoding="utf-8"):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return [row.prompt for row in read_rows(str(tmp_path / name))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n \n"])
def test_every_data_set_in_every_layout(tmp_path, encoding, newline):
    rows, expected = map(list, zip(*ROWS, strict=True))
    lines = newline.join(json.dumps(row, ensure_ascii=False) for row in rows)
    array = json.dumps(rows, indent=1).replace("\n", newline)
    for content in (lines, array):
        assert read(tmp_path, content, "unnamed", encoding) == expected
    text = newline.join(["[Draft] one", ASK, ""])
    assert read(tmp_path, text, "prompts.txt", encoding) == ["[Draft] one", ASK]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: bad JSON"),
        ('oops\n{"prompt": "a"}', "line 1: bad JSON"),
        ('[\n{"prompt": "a"},\n{"title": "b"}\n]', "line 3: no prompt among the keys title"),
        ('[\n{"prompt": "a"}\n', "bad JSON: expected"),
        ('{"prompt": "a"}\n{"question": 5}', "line 2: question must be a string"),
        ('{"messages": [{"role": "user"}]}', "line 1: a message needs"),
        ('{"conversations": [{"from": "Ann", "value": "Hi"}]}', "line 1: .* who is 'ann'"),
        ("\n", "holds no prompts"),
    ],
)
def test_a_broken_line_is_reported_by_its_number(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, content)


def test_another_encoding_is_named_as_the_cause(tmp_path):
    with pytest.raises(ConfigError, match="line 2: the text is neither UTF-8 nor UTF-16"):
        read(tmp_path, "Hello\nWie spät?", "prompts.txt", "cp1252")


def test_few_shot_and_fixed_lengths(tmp_path, tokenizer):
    path = tmp_path / "solved.jsonl"
    path.write_text(
        "\n".join(json.dumps({"question": f"q{i}", "answer": f"a{i}"}) for i in range(4))
    )
    conversations = Workload(str(path), num_prompts=3, few_shot=2).conversations()
    texts = [" ".join(message["content"] for message in each.messages) for each in conversations]
    assert texts == ["q3 a3 q2 a2 q0", "q3 a3 q2 a2 q1", "q3 a3 q2 a2 q0"]
    natural = Workload(str(path)).bodies(tokenizer)[0]["prompt"]
    for length in (10, 300):
        bodies = Workload(str(path), input_len=length).bodies(tokenizer)
        assert {len(body["prompt"]) for body in bodies} == {length}
        assert bodies[0]["prompt"][-5:] == natural[-5:]
