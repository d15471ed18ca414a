"""Text and chat messages to tokens, through the model's own tokenizer and template."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from minispec.engine.model.files import ModelFiles, first_line, refuse_lfs_pointer
from minispec.errors import CheckpointError, RequestError

# Byte-level BPE spells each byte as one printable character.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Tokenizer:
    """Safe to share among threads. A model without tokenizer files takes token ids only."""

    def __init__(self, files: ModelFiles) -> None:
        self._model = files.name
        self.hf: Any = None
        vocabulary = files.find("tokenizer.json") or (
            files.find("merges.txt") and files.find("vocab.json")
        )
        if not vocabulary:
            return
        refuse_lfs_pointer(vocabulary)
        settings = "tokenizer_config.json"
        if not (files.find(settings) and files.read_json(settings).get("chat_template")):
            files.find("chat_template.jinja")
        try:
            self.hf = AutoTokenizer.from_pretrained(
                files.folder, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # `tokenizers` raises plain Exception
            raise CheckpointError(f"cannot load {vocabulary}: {first_line(error)}") from error
        self.backend = self.hf.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers if every id means the same to both."""
        vocabulary = self.backend.get_vocab() if self.hf is not None else {}
        return hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._require()
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode: {error.reason}") from None
        # Unlike `encode`, the batch form releases the GIL, so a huge prompt stalls nobody else.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        if self.hf is None:
            return ""
        return str(self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    @functools.cached_property
    def max_token_characters(self) -> int:
        return max(map(len, self.backend.get_vocab())) if self.hf is not None else 0

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which may be only a part of a character."""
        if self.hf is None or (spelling := self.backend.id_to_token(token)) is None:
            return b""
        text = self.decode([token])
        if spelling.startswith("▁"):  # SentencePiece's space, which decoding drops at the start
            return str(spelling).replace("▁", " ").encode()
        if "\ufffd" not in text:
            return text.encode()
        if match := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(match[1])
        return (
            bytes(map(_BYTE_OF.__getitem__, spelling))
            if _BYTE_OF.keys() >= set(spelling)
            else text.encode()
        )

    def info(self) -> dict[str, Any]:
        self._require()
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        return {"tokenizer_class": type(self.hf).__name__} | {n: getattr(self.hf, n) for n in names}

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        """The template writes its own special tokens, so encode the result without adding any."""
        self._require()
        if not self.hf.chat_template:
            raise RequestError(f"{self._model} has no chat template; send a plain prompt")
        if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise RequestError("a conversation is a list of messages, each with role and content")
        # These would be arguments of `apply_chat_template`, not variables of the template.
        if refused := options.keys() & {"chat_template", "tokenize", "tools", "documents"}:
            raise RequestError(f"chat_template_kwargs must not hold {min(refused)!r}")
        options = {"add_generation_prompt": True, **options, "tokenize": False}
        try:
            return str(self.hf.apply_chat_template(list(messages), **options))
        except Exception as error:  # a template may raise anything on messages that it dislikes
            raise RequestError(f"the chat template failed: {first_line(error)}") from error

    def _require(self) -> None:
        if self.hf is None:
            raise RequestError(f"{self._model} has no tokenizer.json; send token ids")
