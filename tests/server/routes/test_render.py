"""Writing results: offsets into the text, and huge responses in small pieces."""

import json

import pytest

from minispec.api.errors import RequestError
from minispec.api.outputs import CompletionOutput, GenerationError, Logprob, RequestOutput
from minispec.engine.model.files import ModelFiles
from minispec.engine.text.detokenize import Detokenizer
from minispec.engine.text.tokenizer import Tokenizer
from minispec.server.routes.chat import ChatBody, ChatRenderer
from minispec.server.routes.completions import CompletionBody, CompletionRenderer
from minispec.server.routes.parsers.answer import AnswerReader
from tests.support.models import TURN
from tests.support.sentencepiece import save_sentencepiece

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(ModelFiles(save_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))))


def scored(tokens):
    return [{token: Logprob(-1.0, 1)} for token in tokens]


def echo(codec, prompt, tokens, stream=False, **fields):
    """The text and the offsets, for an output of these tokens."""
    body = CompletionBody(prompt=prompt, echo=True, logprobs=0, stream=stream, **fields)
    text, ids = (prompt, codec.encode(prompt)) if isinstance(prompt, str) else (None, prompt)
    output = CompletionOutput(0, logprobs=[])
    result = RequestOutput("", text, ids, [output], [None, *scored(ids[1:])])
    renderer, detokenizer = (
        CompletionRenderer(body, "", codec),
        Detokenizer(codec, ids, body.params({})),
    )
    events = b""
    for count, token in enumerate(tokens, 1):
        last = count == len(tokens)
        output.pieces.append(detokenizer.add(token) + (detokenizer.flush() if last else ""))
        output.logprobs += scored([token])
        output.token_ids.append(token)
        output.finish_reason = "length" if last else None
        events += b"".join(renderer.stream_pieces([result])) if stream else b""
    answers = events.split(b"data: ")[1:] if stream else [b"".join(renderer.whole_pieces([result]))]
    choices = [json.loads(answer)["choices"][0] for answer in answers]
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    return "".join(choice["text"] for choice in choices), offsets


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_index_the_text_that_is_returned(tokenizer, sentencepiece, stream):
    cat, sat = (sentencepiece.backend.token_to_id(word) for word in ("▁cat", "▁sat"))
    assert echo(sentencepiece, "Hi Hi", [cat, TURN, sat], stream) == (
        "Hi Hi cat sat",
        [0, 0, 2, 5, 9, 9],  # the BOS, the first space and the special token are not in the text
    )
    ids = sentencepiece.encode("Hi")
    assert echo(sentencepiece, ids, [TURN, cat], stream, skip_special_tokens=False) == (
        "<s> Hi<turn> cat",
        [0, 3, 6, 12],
    )
    first, second, x = tokenizer.encode("éx", False)
    assert echo(tokenizer, "é<turn> a", [first, second, second, first, x], stream) == (
        "é<turn> aé\ufffd\ufffdx",
        [0, 0, 0, 1, 7, 9, 9, 10, 11, 12],
    )


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)

    def __iter__(self):
        return (self[index] for index in range(len(self)))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_a_large_answer_is_made_a_little_at_a_time(tokenizer, chat, stream):
    count, top = 1100, 9
    row = {token: Logprob(-float(token), token) for token in range(10, 11 + top)}
    rows, tokens = Counted([row] * count), [10] * count
    output = CompletionOutput(0, tokens, ["x"] * count, rows, "length")
    results = [RequestOutput("", "", tokens, [output], rows)]
    shared = {"stream": stream, "prompt_logprobs": top}
    if chat:
        body = ChatBody(messages=HELLO, logprobs=True, top_logprobs=top, **shared)
        renderer = ChatRenderer(body, "", tokenizer, AnswerReader)
    else:
        body = CompletionBody(prompt="", echo=True, logprobs=top, **shared)
        renderer = CompletionRenderer(body, "", tokenizer)
    pieces = []
    for piece in (renderer.stream_pieces if stream else renderer.whole_pieces)(results):
        assert len(piece) < 2**15 and rows.reads < 100
        pieces.append(piece)
        rows.reads = 0
    [choice] = json.loads(b"".join(pieces).removeprefix(b"data: "))["choices"]
    assert len(choice["prompt_logprobs"]) == count and renderer.done
    if chat:
        assert choice["delta" if stream else "message"]["content"] == "x" * count
        assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [
            top
        ] * count
    else:
        assert {len(column) for column in choice["logprobs"].values()} == {2 * count}


@pytest.mark.parametrize(("own", "kind"), [(False, GenerationError), (True, RequestError)])
def test_a_failed_choice_raises_before_any_piece(tokenizer, own, kind):
    failed = CompletionOutput(1, finish_reason="error", error="the cause", grammar_failed=own)
    results = [RequestOutput("", "", [1], [CompletionOutput(0, [5], ["x"], None, "stop"), failed])]
    renderer = CompletionRenderer(CompletionBody(prompt=""), "", tokenizer)
    for pieces in (renderer.whole_pieces(results), renderer.stream_pieces(results)):
        with pytest.raises(kind, match="choice 1 failed: the cause"):
            next(pieces)
