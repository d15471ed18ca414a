"""Lark rules for JSON that follows a schema, with the keys of each object in any order.

llguidance's `%json` takes keys only in the order of the schema, so a model that starts with a later
one can never write the earlier ones. Objects and arrays are therefore spelled out here, and `%json`
gets what is inside them. Keywords that fit neither, such as `minProperties`, are skipped.
"""

import json
import re
from typing import Any

from minispec.api.params import JSON_ON_ONE_LINE
from minispec.engine.text.grammar_schema import resolve, restate
from minispec.server.http.body import Json

MAX_READ_CHARACTERS = 2**23  # references can multiply a schema without end
TRACKED_KEYS = 64  # the bits of a rule's parameter; further keys may be missing or repeated
UNUSED = ("title", "description", "default", "examples", "$defs", "definitions", "$schema", "$id")
STRUCTURE = re.compile(r'"(properties|required|\$ref)":')
STRING = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-fA-F]{4})*"/'


def json_rule(schema: Json) -> str:
    """For a schema that must hold in full. Raises ValueError."""
    return _json(restate(schema), lenient=False)


def _json(schema: Json, lenient: bool = True) -> str:
    options = {**JSON_ON_ONE_LINE, "lenient": lenient}  # as templates write calls
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def lexeme(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return quoted.replace("\x7f", r"\u007f")  # the one that JSON allows and Lark does not


def literal(value: str) -> str:
    """The lexeme of a JSON string."""
    return lexeme(json.dumps(value, ensure_ascii=False))


class AnyOrder:
    """Collects the rules of any number of schemas."""

    def __init__(self) -> None:
        self.rules: dict[str, str] = {}
        self._names: dict[str, str] = {}  # of rules, by the text of their schema
        self._root: Json = {}
        self._read = 0

    def add(self, schema: Json) -> str:
        """The name of its rule. Raises ValueError."""
        self._root = restate(schema, lenient=True)
        self._names = {text: name for text, name in self._names.items() if "$ref" not in text}
        try:
            return self._rule(self._root)
        except RecursionError:
            raise ValueError("its references nest too deeply") from None
        except (TypeError, AttributeError) as error:
            raise ValueError(f"a keyword has a value of the wrong type: {error}") from None

    def _rule(self, schema: Any) -> str:
        schema = {} if schema is True else {k: v for k, v in schema.items() if k not in UNUSED}
        text = self._text(schema)
        if text not in self._names:
            name = self._names[text] = f"value_{len(self.rules)}"
            self.rules[name] = ""  # a schema may refer to itself
            self.rules[name] = self._body(name, self._flatten(schema))
        return self._names[text]

    def _body(self, name: str, schema: Json) -> str:
        if "enum" in schema or "const" in schema or not STRUCTURE.search(self._text(schema)):
            return _json(schema)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                rest = {key: value for key, value in schema.items() if key != keyword}
                options = filter(is_possible, schema[keyword])
                return " | ".join(self._rule({"allOf": [rest, option]}) for option in options)
        kind = schema.get("type", "array" if "items" in schema else "object")
        if isinstance(kind, list):
            return " | ".join(self._rule({**schema, "type": each}) for each in kind)
        if kind == "object":
            return self._object(name, schema)
        return self._array(schema) if kind == "array" else _json(schema)

    def _object(self, name: str, schema: Json) -> str:
        """The parameter of its rules has a bit for each key that has been written."""
        others = schema.get("additionalProperties", True)
        required = dict.fromkeys(schema.get("required", ()), True if others is False else others)
        listed = required | schema.get("properties", {})
        values = {key: value for key, value in listed.items() if is_possible(value)}
        members = []
        for bit, (key, value) in enumerate(values.items()):
            after = f"set_bit({bit}) %if bit_clear({bit})" if bit < TRACKED_KEYS else "_"
            members.append(f'{literal(key)} ": " {self._rule(value)} {name}_rest::{after}')
        if others is not False:
            other_key = f"{name.upper()}_KEY"
            self.rules[other_key] = " & ~".join([STRING, *map(literal, listed)])
            members.append(f'{other_key} ": " {self._rule(others)} {name}_rest::_')
        if not members:
            return '"{" "}"'
        go_on, end = f'", " {name}_member::_', '"}"'
        if others is False and len(values) <= TRACKED_KEYS:
            go_on += f" %if not(is_ones([0:{len(values)}]))"
        if needed := min(len(required.keys() & values), TRACKED_KEYS):
            end += f" %if is_ones([0:{needed}])"
        self.rules[f"{name}_member::_"] = "\n | ".join(members)
        self.rules[f"{name}_rest::_"] = f"{go_on}\n | {end}"
        return f'"{{" {name}_member::0x0' + ("" if needed else ' | "{" "}"')

    def _array(self, schema: Json) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most is not None and most >= 2**31:  # Lark counts no further, nor does any output
            most = None
        first, item = schema.get("prefixItems"), schema.get("items", True)
        if isinstance(item, list):  # a tuple, as older drafts write it
            first, item = item, schema.get("additionalItems", True)
        first = list(filter(is_possible, first or [item]))[:most]
        body, spare = "", "" if most is None else most - len(first)
        if is_possible(item) and spare != 0:
            body = f'(", " {self._rule(item)}){{{max(least - len(first), 0)},{spare}}}'
        for index, each in reversed(list(enumerate(first))):
            comma = '", " ' if index else ""
            body = f"({comma}{self._rule(each)} {body}){'?' if index >= least else ''}"
        return f'"[" {body} "]"'

    def _flatten(self, schema: Any) -> Json:
        """With `$ref` and `allOf` merged in. Of two values for a keyword, the later one counts."""
        if schema is True:
            return {}
        self._text(schema)
        parts = [resolve(self._root, schema["$ref"])] if "$ref" in schema else []
        merged = {k: v for k, v in schema.items() if k not in ("$ref", "allOf", *UNUSED)}
        for part in map(self._flatten, [*parts, *schema.get("allOf", ())]):
            both = merged | part
            if "required" in merged and "required" in part:
                both["required"] = merged["required"] + part["required"]
            if "properties" in merged and "properties" in part:
                ours, theirs = merged["properties"], part["properties"]
                shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
                both["properties"] = ours | theirs | shared
            merged = both
        return merged

    def _text(self, schema: Json) -> str:
        text = json.dumps(schema)
        self._read += len(text)
        if self._read > MAX_READ_CHARACTERS:
            raise ValueError("it is too large, with its references written out")
        return text


def is_possible(schema: Any) -> bool:
    return schema is not False and (schema is True or schema.get("enum") != [])
