"""Chat templates give `transformers`' prompts, and cannot grow without bound."""

import functools
import tracemalloc

import pytest

from minispec.api.errors import RequestError
from minispec.engine.model.files import ModelFiles
from minispec.engine.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
EACH = "{% for m in messages %}BODY{% endfor %}"
EVERYTHING = """  {% macro show(value) %}<{{ value }}>{% endmacro %}
{% set ns = namespace(text="", seen=[]) %}
{% for m in messages %}
    {% if m.role == "system" %}{% continue %}{% endif %}
    {% set ns.text = ns.text + m.content.replace("a", "b") %}{% set ns.seen = ns.seen + [m.role] %}
    {% generation %}{{ show(m.content | replace("H", "J")) }}{% endgeneration %}
{{ missing }}{{ none }}{{ 2 * 3 }}{{ "-" * loop.index }}{{ eos_token }}
{% endfor %}
{% set block %}{{ ns.seen | join(", ") }}{{ "/".join(ns.seen) }}{% endset %}{{ block | upper }}
{{ messages | join("+", attribute="role") }}{{ messages | map(attribute="role") | join }}
{{ tools | tojson }}{{ tools | tojson(indent=4, sort_keys=true) }}
{{ tools | tojson(true, separators=(",", ":")) }}{{ ns.text }}{{ extra }}
{{ messages[-1].content }}{% if add_generation_prompt %}go{% endif %}
"""


@pytest.fixture
def of(target):
    return functools.partial(Tokenizer, ModelFiles(target))


@pytest.mark.parametrize("continued", [False, True])
def test_a_prompt_is_that_of_transformers(of, continued):
    messages = [{"role": "system", "content": "S"}, *HELLO, {"role": "assistant", "content": "a<é"}]
    options = {"tools": [{"name": "é<", "a": [1.5, None, {}]}], "extra": {"b": 1}}
    options |= {"continue_final_message": continued, "add_generation_prompt": not continued}
    tokenizer = of(EVERYTHING)
    expected = tokenizer.hf.apply_chat_template(messages, tokenize=False, **options)
    assert tokenizer.render_chat(messages, options) == expected


def test_transformers_itself_is_left_unbounded(of):
    tokenizer = of("{{ 'x' * 10**7 }}")
    assert len(tokenizer.hf.apply_chat_template(HELLO, tokenize=False)) == 10**7


@pytest.mark.parametrize(
    "template",
    [
        EACH.replace("BODY", "{{ m.content + big }}"),
        "{% macro all() %}" + EACH.replace("BODY", "{{ m.content ~ big }}") + "{% endmacro %}"
        "{{ all() }}",
        "{% set ns = namespace(s='') %}" + EACH.replace("BODY", "{% set ns.s = ns.s + big %}"),
        "{% set ns = namespace(s=[]) %}"
        + EACH.replace("BODY", "{% set ns.s = ns.s + [m.role ~ big] %}"),
        "{{ messages | map(attribute='content') | join(big) }}",
        "{{ big.join(messages | map(attribute='content')) }}",
        "{{ big | replace('x', big[:1000]) }}",
        "{{ big.replace('x', big[:1000]) }}",
        "{{ big * messages | length }}",
        "{{ tools | tojson(indent=4) }}",
    ],
)
def test_rendering_stops_at_a_bound(of, template):
    tokenizer = of(template + "{% if tools %}{% endif %}")
    nested = functools.reduce(lambda inner, _: [inner], range(100), [1] * 10**5)
    options = {"big": "x" * 10**6, "tools": [{"a": nested}] if "tools" in template else None}
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="writes more than 8388608 characters"):
            tokenizer.render_chat(HELLO * 1000, options)
        assert tracemalloc.get_traced_memory()[1] < 30 * 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "name", ["eos_token", "pad_token", "messages", "raise_exception", "conversations", "tokenize"]
)
def test_arguments_cannot_replace_what_the_renderer_sets(tokenizer, name):
    with pytest.raises(RequestError, match=f"chat_template_kwargs must not hold '{name}'"):
        tokenizer.render_chat(HELLO, {name: "x"})


def test_a_template_that_ignores_tools_refuses_them(of):
    with pytest.raises(RequestError, match="tools: the chat template does not show them"):
        of("No tools: {{ messages[0].tools }}").render_chat(HELLO, {"tools": [{"name": "f"}]})
