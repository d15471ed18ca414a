"""Lark rules that hold Qwen3-Coder's XML arguments to a schema, in any order.

A plain string, or one of several, is written as it is. Any other value is JSON, so a string with a
pattern or a length gets quotes.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from minispec.engine.text.grammar_schema import NOTES, resolve
from minispec.server.http.body import Json
from minispec.server.routes.parsers.arguments import TRACKED_KEYS, is_possible, lexeme
from minispec.server.routes.parsers.xml_calls import END_PARAMETER, PARAMETER, Signature

DEFINITIONS = ("$defs", "definitions")
FLAT = {"type", "properties", "required", "additionalProperties", "$schema", *NOTES, *DEFINITIONS}
OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
NAME = re.compile(r"[^<>\s]+")
MAX_CHOICES = 256
MAX_COPIED = 2**17  # characters: each argument with a reference gets a copy of the definitions
STRING, NULL = {"type": "string"}, {"type": "null"}
NULLABLE = ({"type": ["string", "null"]}, {"anyOf": [STRING, NULL]})

SHARED_RULES = {
    "xml_text[lazy]": f"/(?s:.*)/ {lexeme(END_PARAMETER)}",
    "xml_any": rf'(/{PARAMETER}[^<>\s]+>\n/ xml_text "\n")*',
}


def fits(schema: Json) -> bool:
    """Whether it is just a list of arguments, each of which has a schema of its own."""
    listed, required = schema.get("properties"), schema.get("required", [])
    text = json.dumps(schema)
    return (
        schema.keys() <= FLAT
        and schema.get("additionalProperties") is False
        and isinstance(listed, dict)
        and len(listed) <= TRACKED_KEYS
        and all(NAME.fullmatch(key) and isinstance(each, dict) for key, each in listed.items())
        and all(is_possible(each) and "not" not in each for each in listed.values())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
        and not OTHER_REFERENCE.search(text)
        and min(len(listed), text.count('"$ref"')) * len(text) <= MAX_COPIED
    )


def signature(schema: Json) -> Signature:
    """Of a schema that `fits`."""
    types = {key: _as_text(each, schema)[0] for key, each in schema["properties"].items()}
    return Signature(types, has_grammar=True, enforced=True)


def rules(name: str, schema: Json, json_rule: Callable[[Json], str]) -> dict[str, str]:
    """The parameter of the rule `_rest` has a bit for each argument that has been written."""
    required = dict.fromkeys(schema.get("required", ()))
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    written, members = {}, []
    for bit, (key, each) in enumerate((required | schema["properties"]).items()):
        value = _as_text(each, schema)[1]
        if not value:
            own = each | definitions if "$ref" in json.dumps(each) else each
            written[f"{name}_{bit}"] = json_rule(own)
            value = f"{name}_{bit} {lexeme(END_PARAMETER)}"
        opening = lexeme(f"{PARAMETER}{key}>\n")
        members.append(rf'{opening} {value} "\n" {name}_rest::set_bit({bit}) %if bit_clear({bit})')
    members.append(f'"" %if is_ones([0:{len(required)}])' if required else '""')
    if len(members) == 1:
        return {name: '""'}
    return {name: f"{name}_rest::0x0", f"{name}_rest::_": "\n | ".join(members), **written}


def _as_text(schema: Any, root: Json) -> tuple[set[str], str]:
    """The types of a value that needs no quotes, and Lark for it with its closing tag."""
    if schema.keys() - NOTES == {"$ref"}:  # as pydantic has an enum
        schema = resolve(root, schema["$ref"])
    bare = {k: v for k, v in schema.items() if k not in NOTES} if isinstance(schema, dict) else {}
    if bare == STRING or bare in NULLABLE:
        return {"string"} if bare == STRING else {"string", "null"}, "xml_text"
    choices = bare.pop("enum", None)
    if bare not in (STRING, {}) or not isinstance(choices, list) or not choices:
        return set(), ""
    if len(choices) > MAX_CHOICES or not all(type(c) is str and "\n" not in c for c in choices):
        return set(), ""
    return {"string"}, f"({' | '.join(lexeme(choice + END_PARAMETER) for choice in choices)})"
