"""Restates a JSON schema in the keywords and the regex syntax that llguidance knows.

Whatever fits the result fits the original. What cannot be restated stays for llguidance to refuse,
or to skip if it is `lenient`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# The keywords that hold a schema or a list of them, and those that hold them by name.
NESTING = ("items", "prefixItems", "additionalItems", "additionalProperties")
NESTING_BESIDE = ("allOf", "anyOf", "oneOf")
NAMING = ("properties", "patternProperties", "$defs", "definitions")
NOTES = ("title", "description", "default", "examples", "$comment", "deprecated")

# Values with which a keyword restricts nothing, and the keywords without which it does not.
IDLE: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "not": [False],
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], [True, {}]),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], [{}]),
}
NEEDS = {"if": {"then", "else"}, "then": {"if"}, "else": {"if"}}
NEEDS |= {"minContains": {"contains"}, "maxContains": {"contains"}}

# The standard's, and pydantic's that it checks. Any other is only a note, like "password".
FORMATS = re.compile(
    r"date(-time)?|time|duration|(idn-)?(email|hostname)|ipv\w+|[ui]ri(-reference|-template)?"
    r"|uuid\d?|(relative-)?json-pointer|regex"
)
LARGEST = 2**63 - 1024  # llguidance reads a bound as a double, and then as an int64
ENDLESS = 2**31  # characters, which no output reaches
MAX_FOLLOWED = 2**17  # names that are read through references, which can multiply a schema

REGEX_PIECE = re.compile(
    r"(?P<beyond>\(\?(<?[=!]|>|P=|[a-z]*m[a-z]*[:)])|\\[bBk1-9]|\\u[dD][89a-fA-F])"
    r"|\[(?P<negated>\^?)(?P<members>(\[:\^?[a-z]+:\]|\\.|[^\]\\])*+)(\]|$)"
    r"|(?P<kept>\\[pPux]\{[^{}]*\}|\{\d+(,\d*)?\})|\\.|\{",
    re.DOTALL,
)
MEMBER_PIECE = re.compile(r"\[:\^?[a-z]+:\]|\\.|[\[&~]", re.DOTALL)
ESCAPES = {r"\0": r"\x00", r"\b": r"\x08", r"\Z": r"\z"}  # the second within a class


def restate(schema: Schema, lenient: bool = False) -> Schema:
    """A copy. Raises ValueError, which names the keyword."""
    root: Schema = json.loads(json.dumps(schema))
    references = _References(root)
    for each in subschemas(root):
        _drop_idle(each)
        _limit_bounds(each, lenient)
        _restate_names(each, references, lenient)
        _restate_patterns(each, lenient)
        _require_tag(each, references)
    return root


def subschemas(schema: Any) -> Iterator[Schema]:
    """It and all within it. Each may be changed before the next is found."""
    pending = [schema]
    while pending:
        if isinstance(each := pending.pop(), list):
            pending += each
        elif isinstance(each, dict):
            yield each
            for keyword, value in each.items():
                if keyword in NESTING or keyword in NESTING_BESIDE:
                    pending.append(value)
                elif keyword in NAMING and isinstance(value, dict):
                    pending += value.values()


def resolve(root: Schema, reference: Any) -> Any:
    """Raises ValueError."""
    found: Any = {"#": root}
    try:
        for step in unquote(reference).split("/"):
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, ValueError, TypeError):
        raise ValueError(f"the $ref {reference!r:.80} points at nothing") from None
    return found


class _References:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._names = 0

    def follow(self, schema: Any) -> Any:
        """One step, for a schema that is only a reference."""
        if not (isinstance(schema, dict) and schema.keys() - NOTES == {"$ref"}):
            return schema
        try:
            found = resolve(self._root, schema["$ref"])
        except ValueError:
            return schema  # it may be an anchor
        if isinstance(found, dict):
            lists = (found.get("enum"), found.get("properties"), found.get("required"), found)
            self._names += sum(len(each) for each in lists if isinstance(each, list | dict))
            self._names += len(pattern) if isinstance(pattern := found.get("pattern"), str) else 0
        if self._names > MAX_FOLLOWED:
            raise ValueError("it is too large, with each $ref written out")
        return found


def _drop_idle(schema: Schema) -> None:
    for keyword, value in list(schema.items()):
        if (
            value in IDLE.get(keyword, ())
            or (keyword in NEEDS and NEEDS[keyword].isdisjoint(schema))
            or (keyword == "format" and isinstance(value, str) and not FORMATS.fullmatch(value))
            or (keyword == "maxLength" and isinstance(value, int | float) and value >= ENDLESS)
        ):
            del schema[keyword]
    if schema.get("not") in (True, {}):  # zod's word for a value that must be absent
        del schema["not"]
        schema["enum"] = []


def _limit_bounds(schema: Schema, lenient: bool) -> None:
    for sign, name in ((-1, "Minimum"), (1, "Maximum")):
        for keyword in (name.lower(), f"exclusive{name}"):
            if isinstance(bound := schema.get(keyword), int | float) and sign * bound > LARGEST:
                schema[keyword] = sign * LARGEST
                if lenient:  # or no number could have an exponent
                    del schema[keyword]


def _restate_names(schema: Schema, references: _References, lenient: bool) -> None:
    """`propertyNames` is a second schema for the object, which allows no other properties."""
    names = references.follow(schema.get("propertyNames"))
    if lenient or not (names is True or isinstance(names, dict)):
        return
    rules = {} if names is True else {k: v for k, v in names.items() if k not in NOTES}
    if rules.pop("type", "string") != "string" or not isinstance(schema.get("allOf", []), list):
        return
    allowed: Schema | None = None
    if rules.keys() in ({"enum"}, {"const"}):
        if not isinstance(listed := rules.get("enum", [rules.get("const")]), list):
            return
        allowed = {"properties": {name: True for name in listed if isinstance(name, str)}}
    elif rules.keys() == {"pattern"} and isinstance(rules["pattern"], str):
        allowed = {"patternProperties": {rules["pattern"]: True}}
    elif rules and rules.keys() <= {"minLength", "maxLength"}:
        lengths = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
        allowed = {"patternProperties": {rf"^[\s\S]{{{lengths}}}$": True}}
    elif rules:
        return
    del schema["propertyNames"]
    if allowed:
        schema.setdefault("allOf", []).append(allowed | {"additionalProperties": False})


def _require_tag(schema: Schema, references: _References) -> None:
    """A tag with a default is optional, and without it an object may fit several of `oneOf`.

    llguidance itself checks that the tags tell the options apart.
    """
    options, required = schema.get("oneOf"), schema.get("required", [])
    if not (isinstance(options, list) and len(options) > 1 and isinstance(required, list)):
        return
    first, *others = (_tags(references.follow(option)) for option in options)
    for name in first:
        if all(name in other and other[name] != first[name] for other in others):
            schema["required"] = required if name in required else [name, *required]
            return


def _tags(schema: Any) -> Schema:
    """The properties that have fixed values."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return {
        name: each.get("enum", [each.get("const")])
        for name, each in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(each, dict) and ("const" in each or "enum" in each)
    }


def _restate_patterns(schema: Schema, lenient: bool) -> None:
    for keyword in schema.keys() & {"pattern", "patternProperties"}:
        given = schema.pop(keyword)
        try:
            if keyword == "pattern":
                schema[keyword] = _for_rust(given) if isinstance(given, str) else given
            elif lenient:  # llguidance refuses two that overlap, even then
                schema.pop("additionalProperties", None)
            elif isinstance(given, dict):
                schema[keyword] = {_for_rust(pattern): each for pattern, each in given.items()}
            else:
                raise ValueError("must be an object")
        except ValueError as error:
            if not lenient:
                raise ValueError(f"{keyword} {error}") from None


def _for_rust(pattern: str) -> str:
    """JavaScript reads some characters as themselves that Rust's `regex` does not."""

    def literal(piece: re.Match[str]) -> str:
        text = piece[0]
        if len(text) == 1:
            return f"\\{text}"
        if text[1] in "<>" or not text.isascii():
            return text[1]
        return ESCAPES.get(text, text)

    def translate(piece: re.Match[str]) -> str:
        if piece["beyond"] or re.search(r"\\u[dD][89a-fA-F]", piece["members"] or ""):
            raise ValueError(f"{pattern!r:.80} has {piece[0]:.20}, which a grammar cannot follow")
        if piece["members"] is None:
            return piece["kept"] or literal(piece)
        if piece[0] in ("[]", "[^]"):
            return r"[\s\S]" if piece["negated"] else r"[^\s\S]"
        end = piece[0][1 + len(piece["negated"]) + len(piece["members"]) :]
        return f"[{piece['negated']}{MEMBER_PIECE.sub(literal, piece['members'])}{end}"

    return REGEX_PIECE.sub(translate, pattern)
