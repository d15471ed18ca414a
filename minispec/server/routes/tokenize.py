"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

import msgspec

from minispec.api.errors import RequestError
from minispec.server.http import costs, limits
from minispec.server.http.body import Body, Items, Json
from minispec.server.http.budget import Claim
from minispec.server.http.failures import FieldError
from minispec.server.routes.chat import Conversation
from minispec.server.routes.common.served import ServedModel


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default for a prompt, and not for messages


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Items[int]


def tokenize(served: ServedModel, data: bytes, claim: Claim) -> bytes:
    body, backend = TokenizeBody.parse(data), served.backend
    served.check_name(body.model)
    if (body.prompt is None) == (not body.messages):
        raise RequestError("give either prompt or messages")
    text = body.render(backend.tokenizer)[0] if body.prompt is None else body.prompt
    special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    tokens = encode(served, text, special, claim)
    answer = {"count": len(tokens), "max_model_len": backend.max_model_len, "tokens": tokens}
    return msgspec.json.encode(answer)


def encode(served: ServedModel, text: str, add_special_tokens: bool, claim: Claim) -> list[int]:
    size = limits.check_text(text, served.backend.max_model_len)
    claim.resize(claim.bytes + costs.TOKENIZING_BYTE * size)
    return served.backend.tokenizer.encode(text, add_special_tokens)


def detokenize(served: ServedModel, data: bytes, claim: Claim) -> bytes:
    body, backend = DetokenizeBody.parse(data), served.backend
    count = len(body.tokens)
    if count > (limit := limits.for_context(limits.MAX_DETOKENIZED, backend.max_model_len)):
        raise FieldError("tokens", f"there are {count}, and the limit is {limit}")
    claim.resize(claim.bytes + costs.DETOKENIZED_TOKEN * count)
    served.check_name(body.model)
    if not all(0 <= token < backend.vocab_size for token in body.tokens):
        raise FieldError("tokens", f"ids go from 0 to {backend.vocab_size - 1}")
    return msgspec.json.encode({"prompt": backend.tokenizer.decode(body.tokens)})


def info(served: ServedModel) -> Json:
    return served.backend.tokenizer.info()
