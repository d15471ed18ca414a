"""Renders a chat with `transformers`, and stops a template whose text grows without bound.

A template may repeat a client's value for each message, so a small request can ask for gigabytes.
"""

import functools
import inspect
import io
import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from minispec.api.errors import ContextLengthError, RequestError
from minispec.api.messages import ToolsNotShownError

MAX_CHARACTERS = 2**23  # eight for each token of the longest contexts
TALLY = "characters so far"  # a variable that no template can name
SETTABLE = {"tools", "add_generation_prompt", "continue_final_message"}

_compiling = threading.Lock()


def render(tokenizer: Any, messages: Sequence[Any], options: Mapping[str, Any]) -> str:
    """What `tokenizer.apply_chat_template` gives as text."""
    source = _own(tokenizer.get_chat_template(None, options.get("tools")))
    with _compiling:
        template = _compile_jinja_template(source)
        if "render" not in vars(template):
            _add_bound(template, source)
    if refused := (options.keys() & reserved_names(tokenizer)) - SETTABLE:
        raise RequestError(
            f"chat_template_kwargs must not hold {min(refused)!r}", "chat_template_kwargs"
        )
    if options.get("tools") and "tools" not in template.variables:
        raise ToolsNotShownError(
            "tools: the chat template does not show them to the model; set a chat_template "
            "(--chat-template) that does",
            "tools",
        )
    options = {"add_generation_prompt": True, **options, "chat_template": source, "tokenize": False}
    return str(tokenizer.apply_chat_template(list(messages), **options))


def reserved_names(tokenizer: Any) -> set[str]:
    """What `transformers` gives a template, or takes for an argument of its own."""
    names = {"messages", *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}
    names |= _argument_names(type(tokenizer).apply_chat_template)
    return names | set(_compile_jinja_template("").globals)


class _OwnSource(str):
    """Has its own entry in `transformers`' cache, so that others never get the bounded template."""

    def __hash__(self) -> int:
        return id(self)


_own = functools.cache(_OwnSource)


@functools.cache
def _argument_names(apply_chat_template: Any) -> set[str]:
    functions = apply_chat_template, render_jinja_template
    return {name for function in functions for name in inspect.signature(function).parameters}


def _add_bound(template: Any, source: str) -> None:
    """`transformers` has no hook for this. Each of its templates has its own environment."""
    environment = template.environment
    filters, call = environment.filters, environment.call
    join, replace = filters["join"], filters["replace"]

    @jinja2.pass_eval_context
    def join_filter(context: Any, value: Any, d: Any = "", attribute: Any = None) -> Any:
        return join(context, _joinable(str(d), value), d, attribute)

    @jinja2.pass_eval_context
    def replace_filter(context: Any, text: Any, old: Any, new: Any, count: Any = None) -> Any:
        _check_replace(str(text), str(old), str(new))
        return replace(context, text, old, new, count)

    def call_method(context: Context, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(text := getattr(method, "__self__", None), str):
            if method.__name__ == "join":
                args = (_joinable(text, *args),)
            elif method.__name__ == "replace":
                _check_replace(text, *args[:2])
        return call(context, method, *args, **kwargs)

    # One call of these can multiply its arguments, so each is checked beforehand.
    filters.update(join=join_filter, replace=replace_filter, tojson=_tojson)
    environment.call, environment.intercepted_binops = call_method, {"*"}
    environment.binop_table["*"] = _multiply

    # Text can pile up only in an output, a list or a variable.
    filters.update(tallied=_tallied, checked=_checked)
    tree = environment.parse(source)
    for node in list(tree.find_all((nodes.Output, nodes.List, nodes.Assign))):
        if isinstance(node, nodes.Output):
            node.nodes = [_through(_through(each, "string"), "tallied") for each in node.nodes]
        elif isinstance(node, nodes.List):
            node.items = [_through(each, "tallied") for each in node.items]
        else:
            node.node = _through(node.node, "checked")
    bounded = environment.from_string(tree.set_environment(environment))
    template.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
    template.render = lambda **variables: bounded.render(variables | {TALLY: [0]})


def _through(node: nodes.Expr, name: str) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _check(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise ContextLengthError(
            f"the chat template writes more than {MAX_CHARACTERS} characters for this request, "
            "far too many for the maximum context length",
            "messages",
        )


@jinja2.pass_context
def _tallied(context: Context, value: Any) -> Any:
    if isinstance(value, str):
        tally = context[TALLY]
        tally[0] += len(value)
        _check(tally[0])
    return value


def _checked(value: Any) -> Any:
    if isinstance(value, str | list):
        _check(len(value))
    return value


def _joinable(separator: str, values: Iterable[Any]) -> list[Any]:
    listed, size = [], 0
    for value in values:
        size += len(separator) + (len(value) if isinstance(value, str) else 0)
        _check(size)
        listed.append(value)
    return listed


def _check_replace(text: str, old: str, new: str) -> None:
    _check(len(text) + text.count(old) * (len(new) - len(old)))


def _multiply(left: Any, right: Any) -> Any:
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, str | list) and isinstance(times, int):
            _check(len(repeated) * times)
    return left * right


def _tojson(
    x: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """As `transformers` defines it."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and separators is None:  # in proportion to `x`, and far faster in one call
        return encoder.encode(x)
    _check(indent if isinstance(indent, int) else 0)
    text = io.StringIO()
    for piece in encoder.iterencode(x):
        _check(text.tell() + len(piece))
        text.write(piece)
    return text.getvalue()
