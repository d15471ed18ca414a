"""A tiny chat model that says chosen things.

Its layers add nothing, and each token's embedding points at the head's row of the token that is to
follow. Its template ends a prompt with the last character of the last message: the cue of a script.
"""

import itertools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.models import EOS, SPECIAL, make_model

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # added tokens, as in Qwen
PYTHON_TAG = "<|python_tag|>"  # a special token, as in Llama
POISON = "`"
TEMPLATE = """{% if tools %}<turn>tools: {{ tools | tojson }}{% endif %}
{%- if reasoning_effort %}<turn>effort: {{ reasoning_effort }}{% endif %}
{%- for m in messages %}<turn>{{ m.role }}{{ m.tool_call_id }}: {{ m.content }}
{%- if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}
{%- for call in m.tool_calls %}[{{ call.function.name }}
{%- for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}]
{%- endfor %}{% endfor %}
{%- if add_generation_prompt %}<turn>assistant{{ messages[-1].content[-1:] }}
{%- if enable_thinking is true %}<think>{% endif %}{% endif %}"""

# A token has one successor, so scripts can share only their ends.
WEATHER_CALL = ["<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": "Zür', 'ich"}}\n']
TIME_CALL = ["\n<tool", '_call>\n{"name": "time", "arguments": {}}\n</tool_', "call>"]
SCRIPTS = {
    "?": ["<think>", "\nI need", " both.\n", "</think>", "\n\nOne moment.\n"]
    + [*WEATHER_CALL, "</tool_call>", *TIME_CALL],
    "!": ["It is", " sunny."],
    "#": ["<tool_", 'call>\n{"name": "weather", oops}', "\n</tool_call>"],
    "%": [PYTHON_TAG, '{"name": "weather", "param', 'eters": {"city": "Oslo"}}'],
    "&": ["<tool_call>\n<fun", "ction=weather>\n<parameter=city>\nSan ", "José", "\n</parameter>"]
    + ["\n</function>\n</tool_call>"],
    "~": ["So far", " so good", POISON],
}


AUTO = ["--enable-auto-tool-choice", "--served-model-name", "tiny", "alias"]
FLAGS = {
    "hermes": [
        *AUTO,
        "--tool-call-parser=hermes",
        "--reasoning-parser=qwen3",
        "--spec-method=ngram",
    ],
    "llama3_json": [*AUTO, "--tool-call-parser=llama3_json"],
    "qwen3_xml": [*AUTO, "--tool-call-parser=qwen3_xml"],
}


def save_scripted(folder, poisoned=False):
    """`poisoned` makes the embedding of `POISON` NaN."""
    spelling = bytes_to_unicode()

    def spell(text):
        return "".join(spelling[byte] for byte in text.encode())

    scripts = [[spell(word) for word in (cue, *words)] for cue, words in SCRIPTS.items()]
    words = dict.fromkeys([*SPECIAL, *spelling.values(), *itertools.chain(*scripts)])
    ids = {word: index for index, word in enumerate(words)}
    backend = Tokenizer(models.BPE(ids, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL, PYTHON_TAG])
    backend.add_tokens(TAGS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)

    following = torch.full((len(ids),), EOS)
    for script in scripts:
        for word, successor in itertools.pairwise(script):
            following[ids[word]] = ids[successor]
    width = 320  # a dimension for each token
    model = make_model(vocab_size=len(ids), hidden_size=width, num_hidden_layers=1)
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight.data.zero_()
    model.model.norm.weight.data.fill_(1)
    model.lm_head.weight.data = 2 * torch.eye(len(ids), width)
    model.model.embed_tokens.weight.data = torch.eye(width)[following]
    if poisoned:
        model.model.embed_tokens.weight.data[ids[POISON]] = torch.nan
    model.save_pretrained(folder)
    return str(folder)
