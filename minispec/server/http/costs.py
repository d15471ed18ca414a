"""Estimates of the bytes that a request takes. `tools/heavy_requests.py` checks them."""

from minispec.api.errors import RequestError
from minispec.api.grammar_effort import QUICK_S, Effort
from minispec.api.params import SamplingParams
from minispec.server.http import limits

REQUEST = 2**15  # its tasks, and the objects that every request has
CHUNK = 64  # of a body that is still arriving
BODY_BYTE = 3  # as it arrived, and in the copies that parsing makes
WIDE_TEXT_BYTE = 4  # one emoji makes Python keep four bytes for each character of a string
JSON_NUMBER = 40
JSON_CONTAINER = 400  # with the model that it becomes
TOKENIZING_BYTE = 400  # the tokenizer's own, while it runs, if each byte is a word
DETOKENIZED_TOKEN = 1000  # the longest are 256 characters of space
COMPILING = 210 * 10**6  # a grammar that takes more is refused
GRAMMAR = 2**20  # for one that compiles in `QUICK_S`
GRAMMAR_PER_S = 500 * 10**6
LEXER = 130 * 10**6  # at most; it grows with the output
LEXER_TOKEN = 2000

PROMPT_TOKEN = 40
SEQUENCE = 2**13
SEQUENCE_TOKEN = 16  # each sequence has the prompt's tokens and blocks, and a text to match in
SEQUENCE_GRAMMAR = 2**15
LISTED_TOKEN = 130  # one that a sequence biases, penalises or stops at
OUTPUT_TOKEN = 130
LOGPROB = 16


def parsed(body: bytes) -> int:
    """Commas and brackets inside strings are counted too, which errs on the safe side."""
    if (commas := body.count(b",")) > limits.MAX_COMMAS:
        raise RequestError(f"the body holds {commas} commas, and the limit is {limits.MAX_COMMAS}")
    narrow = body.isascii() and b"\\u" not in body
    size = len(body) * (BODY_BYTE + (1 if narrow else WIDE_TEXT_BYTE))
    containers = body.count(b"[") + body.count(b"{")
    return REQUEST + size + JSON_NUMBER * commas + JSON_CONTAINER * containers


def compiling(effort: Effort) -> int:
    return int(GRAMMAR_PER_S * QUICK_S) if effort <= Effort.SHORT_TRIAL else COMPILING


def grammar(compiled_in_s: float) -> int:
    """llguidance does not tell a grammar's size, but it can fill memory only so fast."""
    return min(COMPILING, GRAMMAR + int(GRAMMAR_PER_S * max(0, compiled_in_s - QUICK_S)))


def prompt(tokens: list[int], params: SamplingParams) -> int:
    """Of one prompt and its `n` sequences, before any output."""
    stops = len(params.stop_token_ids or ())
    banned = stops if params.min_tokens else 0
    listed = len(params.logit_bias or ()) + stops + banned
    if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
        listed += len(set(tokens))
    sequence = SEQUENCE + SEQUENCE_TOKEN * len(tokens) + LISTED_TOKEN * listed
    if params.structured_outputs is not None:
        sequence += SEQUENCE_GRAMMAR
    return len(tokens) * (PROMPT_TOKEN + _scores(params.prompt_logprobs)) + params.n * sequence


def output(tokens: int, params: SamplingParams) -> int:
    lexer = 0 if params.structured_outputs is None else min(LEXER, LEXER_TOKEN * tokens)
    return tokens * (OUTPUT_TOKEN + _scores(params.logprobs)) + lexer


def _scores(top: int | None) -> int:
    return 0 if top is None else LOGPROB * (top + 1)
