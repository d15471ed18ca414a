"""Text and chat messages to tokens, through the model's own tokenizer and template."""

import codecs
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from minispec.api.errors import CheckpointError, ConfigError, RequestError, first_line
from minispec.config import EngineConfig
from minispec.config.engine import parse_object
from minispec.engine.model.files import CONFIG, ModelFiles, refuse_lfs_pointer
from minispec.engine.text.template import render, reserved_names

SETTINGS = "tokenizer_config.json"
# `transformers` reads these beside the vocabulary, so a hub model's must be fetched.
COMPANIONS = (
    SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",  # it chooses no template by any other name
    "additional_chat_templates/tool_use.jinja",
)

# Byte-level BPE spells each byte as one printable character.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Spelling(NamedTuple):
    """What a token adds to a text."""

    data: bytes  # may be only a part of a character
    opening: bytes  # the same at the start of a text, where SentencePiece drops a space
    special: bool = False
    fallback: bool = False  # it is one of SentencePiece's tokens for a single byte


class Tokenizer:
    """Safe to share among threads. A model without tokenizer files takes token ids only."""

    def __init__(self, files: ModelFiles, chat_template: str | None = None) -> None:
        self._model = files.name
        self._spellings: dict[int, Spelling] = {}
        self._template_defaults: dict[str, Any] = {}
        self.hf: Any = _load(files)
        self.eos_token_id: int | None = None
        if self.hf is None:
            return
        if chat_template is not None:
            self._use_template(chat_template)
        self.eos_token_id = self.hf.eos_token_id
        self.backend = self.hf.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()

    @classmethod
    def of(cls, config: EngineConfig, model: ModelFiles) -> Self:
        """The tokenizer and the template that the settings name, or else the model's."""
        template = None if config.chat_template is None else _read_template(config.chat_template)
        files = model
        if config.tokenizer not in (None, config.model):
            files = ModelFiles(config.tokenizer, None, config.download_dir, first_file=SETTINGS)
        tokenizer = cls(files, template)
        name = "default_chat_template_kwargs"
        defaults = parse_object(name, config.default_chat_template_kwargs)
        if tokenizer.hf is None and (config.tokenizer or template or defaults):
            raise CheckpointError(f"{files.name} has no tokenizer.json")
        if refused := defaults and defaults.keys() & reserved_names(tokenizer.hf):
            raise ConfigError(f"{name} must not hold {min(refused)!r}")
        tokenizer._template_defaults = defaults
        return tokenizer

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
            raise RequestError(
                f"the prompt is not valid Unicode: {error.reason}", "prompt"
            ) from None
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

    def spell(self, token: int) -> Spelling:
        if token not in self._spellings:
            self._spellings[token] = self._work_out_spelling(token)
        return self._spellings[token]

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which may be only a part of a character."""
        return self.spell(token).data

    def token_text(self, token: int) -> str:
        return self.spell(token).data.decode(errors="replace")

    def info(self) -> dict[str, Any]:
        self._require()
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        info = {"tokenizer_class": type(self.hf).__name__} | {n: getattr(self.hf, n) for n in names}
        return info | {"added_tokens_decoder": self._added_tokens}

    @functools.cached_property
    def _added_tokens(self) -> dict[str, Any]:
        added = sorted(self.backend.get_added_tokens_decoder().items())
        return {str(id_): {"content": each.content, "special": each.special} for id_, each in added}

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        """The template writes its own special tokens, so encode the result without adding any."""
        self._require()
        if not self.hf.chat_template:
            raise RequestError(
                f"{self._model} has no chat template; send a plain prompt, or set chat_template"
            )
        if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise RequestError(
                "a conversation is a list of messages, each with role and content", "messages"
            )
        try:
            return render(self.hf, messages, {**self._template_defaults, **options})
        except RequestError:
            raise
        except Exception as error:  # a template may raise anything on messages that it dislikes
            raise RequestError(
                f"the chat template failed: {first_line(error)}", "messages"
            ) from error

    def _require(self) -> None:
        if self.hf is None:
            raise RequestError(
                f"{self._model} has no tokenizer.json; send token ids, or set tokenizer"
            )

    def _use_template(self, template: str) -> None:
        self.hf.chat_template = template
        try:
            self.render_chat([{"role": "user", "content": ""}], {})
        except RequestError as error:  # a sound template, too, may refuse this conversation
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise ConfigError(f"chat_template, line {cause.lineno}: {cause.message}") from error

    def _work_out_spelling(self, token: int) -> Spelling:
        name = None if self.hf is None else self.backend.id_to_token(token)
        if name is None:  # a model's vocabulary may be padded beyond its tokenizer's
            return Spelling(b"", b"")
        alone = self.decode([token])
        byte = re.fullmatch("<0x([0-9A-Fa-f]{2})>", name)
        if byte and alone != name:
            data = bytes.fromhex(byte[1])
            return Spelling(data, data if alone else b"", fallback=True)
        special = not self.decode([token, token], skip_special_tokens=True)
        if "\ufffd" in alone and _BYTE_OF.keys() >= set(name):
            data = bytes(_BYTE_OF[character] for character in name)
            return Spelling(data, data, special)
        within = self.decode([token, token])[len(alone) :]
        return Spelling(within.encode(), alone.encode(), special)


def _load(files: ModelFiles) -> Any:
    whole = files.find("tokenizer.json")
    vocabulary = whole or (files.find("merges.txt") and files.find("vocab.json"))
    if not vocabulary:
        return None
    for path in filter(None, [vocabulary, *map(files.find, COMPANIONS)]):
        refuse_lfs_pointer(path)
        _refuse_byte_order_mark(path)
    if (files.folder / CONFIG).is_file():
        _refuse_byte_order_mark(files.folder / CONFIG)
    if files.find(SETTINGS):
        files.read_json(SETTINGS)  # names the file if it is broken
    saved_decoder = files.read_json(whole.name).get("decoder") if whole else None
    options = {"local_files_only": True, "trust_remote_code": False}
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.folder, **options)
        # A checkpoint may name a class of the other family, which rebuilds the tokenizer as one
        # of its own, and loses every space. This class takes tokenizer.json as it is.
        decoder = tokenizer.backend_tokenizer.decoder
        if whole and ("ByteLevel" in str(saved_decoder)) != ("ByteLevel" in str(decoder)):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(files.folder, **options)
    except Exception as error:  # `tokenizers` raises plain Exception
        raise CheckpointError(
            f"cannot load the tokenizer of {files.name}: {first_line(error)}"
        ) from error
    return tokenizer


def _refuse_byte_order_mark(path: Path) -> None:
    """`transformers` would fail without naming the file, or put the mark into every chat."""
    with path.open("rb") as file:
        if file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise CheckpointError(f"{path} starts with a byte order mark; save it as plain UTF-8")


def _read_template(source: str) -> str:
    """`source` is a Jinja template, or the path of one."""
    template = source
    if not _is_jinja(source):
        try:
            template = Path(source).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(
                f"chat_template is neither Jinja nor a file of it in UTF-8: {error}"
            ) from error
    if not _is_jinja(template):
        raise ConfigError(f"chat_template {source} holds no Jinja in UTF-8")
    return template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
