import pytest

from minispec.server.routes.parsers.reasoning import ReasoningSplitter, thought_state


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "reasoning", "answer"),
    [
        ("qwen3", "assistant\n", "<think>\na < b\n</think>\n\nYes", "a < b\n", "Yes"),
        ("qwen3", "assistant\n", "<b>Yes</b>", "", "<b>Yes</b>"),
        ("qwen3", "<think>\n", "hm</think>Yes", "hm", "Yes"),
        ("qwen3", "<think>\n\n</think>\n\n", "Yes <think>", "", "Yes <think>"),
        ("qwen3", "assistant\n", "<think>cut short </thi", "cut short </thi", ""),
        ("qwen3", "assistant\n", " <thi", "", " <thi"),
        ("deepseek_r1", "Assistant:", "hm</think>\nYes </think>", "hm", "Yes </think>"),
        ("deepseek_r1", "Assistant:", "<think>hm</think>Yes", "hm", "Yes"),
    ],
)
def test_the_split_does_not_depend_on_how_the_text_arrives(parser, prompt, text, reasoning, answer):
    for size in range(1, len(text) + 1):
        splitter = ReasoningSplitter(parser, prompt)
        starts = range(0, len(text), size)
        parts = [splitter.feed(text[i : i + size], i == starts[-1]) for i in starts]
        assert ["".join(side) for side in zip(*parts, strict=True)] == [reasoning, answer]


@pytest.mark.parametrize(
    ("parser", "before", "begun", "state", "reasoning", "answer"),
    [
        ("qwen3", "assistant\n", "<think>\nMaybe", "open", "\nso", "B"),
        ("deepseek_r1", "<think>\n", "<think>\nok\n</think>\n\nI pick", None, "", "\nso</think>B"),
        ("deepseek_r1", "Assistant:", "ok</think>", None, "", "so</think>B"),
        ("qwen3", "<think>\n\n</think>\n\n", "<think>Maybe", "open", "\nso", "B"),
        ("qwen3", "assistant\n<think>\n", "Maybe ", "open", "\nso", "B"),
        ("qwen3", "user: <think>\nassistant: ", "I pick", None, "", "\nso</think>B"),
        ("qwen3", "user: </think>\nassistant: ", "", "optional", "", "\nso</think>B"),
    ],
)
def test_the_assistants_last_tag_decides_how_a_message_goes_on(
    parser, before, begun, state, reasoning, answer
):
    assert thought_state(parser, before + begun, begun) == state
    splitter = ReasoningSplitter(parser, before + begun, begun)
    assert splitter.feed("\nso</think>B", True) == (reasoning, answer)
