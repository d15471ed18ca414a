"""Text that is written a token at a time equals what `tokenizers` decodes from the whole."""

import random
import sys

import pytest

from minispec import SamplingParams
from minispec.engine.model.files import ModelFiles
from minispec.engine.text.detokenize import Detokenizer
from minispec.engine.text.tokenizer import Tokenizer
from tests.support.engines import generate, greedy, make_engine
from tests.support.models import BOS, EOS, TURN
from tests.support.sentencepiece import save_sentencepiece


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(ModelFiles(save_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))))


@pytest.fixture(scope="module")
def smollm(real):
    return Tokenizer(ModelFiles(real))


@pytest.fixture(params=["tokenizer", "sentencepiece", "smollm"])
def each(request):
    return request.getfixturevalue(request.param)


def spell(tokenizer, text):
    """Without the space that SentencePiece puts first."""
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return tokens[tokenizer.backend.id_to_token(tokens[0]) == "▁" :]


def random_ids(tokenizer, rng):
    """Whole and broken characters, among any tokens: special ones, and ids that are no token."""
    size, tokens = tokenizer.backend.get_vocab_size(with_added_tokens=False), []
    for _ in range(rng.randrange(12)):
        character = spell(tokenizer, rng.choice("a \né鑫🦩"))
        tokens += rng.choice(
            [
                character,
                character,
                character[: rng.randrange(4)],
                character[rng.randrange(4) :],
                [rng.randrange(3)],
                [rng.randrange(size)],
                [size + rng.randrange(-12, 2)],
            ]
        )
    return tokens


def write(tokenizer, prompt, tokens, **options):
    """The pieces, up to the token that completes a stop string; and that string."""
    detokenizer, pieces = Detokenizer(tokenizer, prompt, SamplingParams(**options)), []
    for token in tokens:
        pieces.append(detokenizer.add(token))
        if detokenizer.stop_string:
            break
    return [*pieces, detokenizer.flush()], detokenizer.stop_string


def whole(tokenizer, prompt, tokens, skip=True):
    before = tokenizer.backend.decode(prompt, skip)
    return tokenizer.backend.decode(prompt + tokens, skip).removeprefix(before)


def calls_to_write(tokenizer, tokens, stop):
    """A measure of work: an entry for each call and return."""
    prompt, calls = tokenizer.encode("Hi"), []
    sys.setprofile(lambda frame, event, callee: calls.append(callee))
    try:
        pieces, _ = write(tokenizer, prompt, tokens, stop=stop)
    finally:
        sys.setprofile(None)
    assert "".join(pieces) == whole(tokenizer, prompt, tokens)
    return calls


@pytest.mark.parametrize("skip", [True, False])
def test_random_ids_give_the_text_of_the_whole(each, skip):
    rng = random.Random(0)
    prompts = [[BOS], each.encode("Hi"), each.encode("Hi") + [TURN] * 9]
    for _ in range(1500):
        prompt, tokens = rng.choice(prompts), random_ids(each, rng)
        pieces, _ = write(each, prompt, tokens, skip_special_tokens=skip)
        assert "".join(pieces) == whole(each, prompt, tokens, skip), (prompt, tokens)


def test_random_ids_stop_at_the_first_token_whose_whole_text_holds_a_stop_string(each):
    rng, prompt, stopped = random.Random(1), each.encode("Hi"), 0
    for _ in range(1000):
        tokens = random_ids(each, rng)
        stop = "".join(rng.choices("a \né鑫🦩", k=rng.randint(1, 2)))
        pieces, found = write(each, prompt, tokens, stop=stop)
        for count in range(len(tokens) + 1):
            text = whole(each, prompt, tokens[:count])
            if stop in text:
                break
        expected = (text.partition(stop)[0], count, stop if stop in text else None)
        assert ("".join(pieces), len(pieces) - 1, found) == expected, (tokens, stop)
        stopped += found is not None
    assert stopped > 100


@pytest.mark.parametrize("prompt", ["Hi 🦩\n", "Hi 鑫鑫"])
@pytest.mark.parametrize(("first", "text"), [([], ""), (["<0x0A>", "<0xF0>"], "\ufffd\ufffd")])
def test_sentencepiece_keeps_its_spaces_after_bytes(sentencepiece, prompt, first, text):
    tokens = sentencepiece.hf.convert_tokens_to_ids([*first, "▁cat", "▁sat"])
    pieces, _ = write(sentencepiece, sentencepiece.encode(prompt), tokens)
    assert pieces[len(first) :] == [f"{text} cat", " sat", ""]


def test_a_token_has_the_bytes_that_it_adds_to_a_text(sentencepiece):
    tokens = sentencepiece.hf.convert_tokens_to_ids(["▁cat", "▁", "<0x20>", "<0xF0>", "<s>"])
    assert [*map(sentencepiece.token_bytes, tokens)] == [b" cat", b" ", b" ", b"\xf0", b"<s>"]


@pytest.mark.parametrize("family", ["tokenizer", "sentencepiece"])
@pytest.mark.parametrize("stop", [None, "<turn>x"])
@pytest.mark.parametrize("part", ["special", "stray", "valid"])
def test_a_long_run_costs_no_more_a_token_than_a_short_one(request, family, stop, part):
    tokenizer = request.getfixturevalue(family)
    flamingo = spell(tokenizer, "🦩")
    four = {"special": [TURN] * 4, "stray": flamingo[:1] * 4, "valid": flamingo}[part]
    short, long = (calls_to_write(tokenizer, four * count, stop) for count in (100, 1000))
    assert len(long) < 11 * len(short)
    owners = {type(getattr(callee, "__self__", None)).__module__ for callee in long}
    assert not any("tokenizers" in owner for owner in owners), "a call may hide any cost"


def test_long_stop_strings_that_nearly_match_cost_no_more_than_short_ones(tokenizer):
    def work(length):
        stops = ["a" * length + "b", *(f"a{number}" + "x" * length for number in range(63))]
        return len(calls_to_write(tokenizer, spell(tokenizer, "a") * 1100, stops))

    assert work(1000) < 1.1 * work(3)


@pytest.mark.parametrize(
    ("options", "text", "found"),
    [
        ({"stop": "<turn>"}, "a\n", "<turn>"),
        ({"stop": "\n<turn>c"}, "a\nb", "\n<turn>c"),
        ({"stop": "<turn>", "include_stop_str_in_output": True}, "a\n<turn>", "<turn>"),
        ({"stop": "<turn>c", "skip_special_tokens": False}, "a\n<turn>b\n", "<turn>c"),
        ({"stop": "<turn>d"}, "a\nb\nc", None),
        ({"stop": "turn"}, "a\nb\nc", None),
        ({"stop": "\nb"}, "a", "\nb"),
    ],
)
@pytest.mark.parametrize("family", ["tokenizer", "sentencepiece"])
def test_a_stop_string_may_name_a_special_token(request, family, options, text, found):
    tokenizer = request.getfixturevalue(family)
    a, b, c = (spell(tokenizer, part) for part in ("a\n", "b\n", "c"))
    pieces, stop = write(tokenizer, tokenizer.encode("Hi"), [*a, TURN, *b, TURN, *c], **options)
    assert ("".join(pieces), stop) == (text, found)


def test_a_request_stops_at_a_special_token_but_not_before_min_tokens(target):
    params = [greedy(stop="<turn>", logit_bias={TURN: 100}, min_tokens=n) for n in (0, 3)]
    outputs = [result.outputs[0] for result in generate(make_engine(target), ["Hi"] * 2, params)]
    assert [output.token_ids for output in outputs] == [[TURN], [TURN] * 4]
    assert {(each.text, each.stop_reason) for each in outputs} == {("", "<turn>")}


@pytest.mark.parametrize(
    ("thought", "text", "stop", "kept"),
    [
        ("optional", "<think>Q: a</think>b Q: c", "Q:", "<think>Q: a</think>b "),
        ("optional", "\n<think>\na\n</think>\n\nb\nc", "\n", "\n<think>\na\n</think>\n\nb"),
        ("optional", "<think>a</think>b<c", "<", "<think>a</think>b"),
        ("open", "Q: a</think>Q: b", "Q:", "Q: a</think>"),
        ("open", "a</think>b>b", ">b", "a</think>b"),
        ("open", "Q: cut short", "Q:", "Q: cut short"),
        ("optional", "a Q: b", "Q:", "a "),
        ("optional", " <thing", "<t", " "),
        ("optional", " \n", "\n", " "),
        (None, "<think>Q: a", "Q:", "<think>"),
    ],
)
def test_stop_strings_apply_to_the_answer_only(each, thought, text, stop, kept):
    tokens = spell(each, text)
    pieces, _ = write(each, each.encode("Hi"), tokens, stop=stop, thought=thought)
    assert "".join(pieces).lstrip(" ") == kept.lstrip(" ")


@pytest.mark.parametrize("stop", [None, "never"])
def test_a_stop_tokens_text_is_kept_on_request(target, tokenizer, stop):
    engine, [letter] = make_engine(target), tokenizer.encode("x", False)

    def text(token, **options):
        params = greedy(ignore_eos=False, logit_bias={token: 100}, stop=stop, **options)
        return generate(engine, ["Hi"], params)[0].outputs[0].text

    assert text(letter, stop_token_ids=[letter]) == ""
    assert text(letter, stop_token_ids=[letter], include_stop_str_in_output=True) == "x"
    assert text(EOS, include_stop_str_in_output=True) == ""
    assert text(EOS, include_stop_str_in_output=True, skip_special_tokens=False) == "</s>"
