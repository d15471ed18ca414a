"""The limits on connections and on the size of a request. docs/limits.md states them all."""

from minispec.api.errors import ContextLengthError

MAX_CONNECTIONS = 8192
IDLE_S = 75  # until a request's headers are in; above most clients' own, so that they close first
STALL_S = 120  # to send a body, or to read more of an answer

MAX_BODY_BYTES = 16 * 2**20
MAX_COMMAS = 2**21  # so many numbers, which are decoded in one call that holds the GIL
MAX_TOTAL_TOKENS = 2**25  # that the sequences of one request can reach together
MAX_TOTAL_LOGPROBS = 2**22

MAX_N = 128
MAX_PROMPTS = 2048
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 4096  # in stop_token_ids or logit_bias
MAX_LOGPROBS = 100
MAX_TOOLS = 1024
MAX_TEMPLATE_KWARGS = 256
MAX_FIELD_BYTES = 2**20  # of a field that holds JSON of the client's own shape

# These three grow in proportion for a model whose context is longer than `USUAL_CONTEXT`.
USUAL_CONTEXT = 2**17
MAX_REQUEST_BYTES = 450 * 10**6  # of memory
MAX_TEXT_BYTES = 2**20  # the tokenizer takes a text in one call, which cannot be cancelled
MAX_DETOKENIZED = 2**18


def for_context(limit: int, max_model_len: int) -> int:
    return limit * max(max_model_len, USUAL_CONTEXT) // USUAL_CONTEXT


def check_text(text: str, max_model_len: int) -> int:
    """The size in UTF-8 of a text that may be tokenized."""
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    if size > (limit := for_context(MAX_TEXT_BYTES, max_model_len)):
        raise ContextLengthError(
            f"the prompt has {size} bytes, and at most {limit} are tokenized; the maximum context "
            f"length (max_model_len) is {max_model_len} tokens"
        )
    return size
