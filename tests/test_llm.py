"""The Python interface."""

import json
import subprocess
import sys

import psutil
import pytest

from minispec import LLM, ConfigError, MinispecError, Plan, RequestError
from tests.support.engines import EXACT, greedy, random_prompts, token_ids
from tests.support.models import reference_greedy, save_model, save_tokenizer
from tests.support.servers import eventually, has_ended

PROMPTS = random_prompts([20, 3, 9])

SCRIPT = """
import sys
from minispec import LLM, SamplingParams
drafter = {"method": "remote", "model": sys.argv[2], "policy": "hybrid", "draft_timeout_ms": 5000}
llm = LLM(sys.argv[1], speculative_config=drafter)
[result] = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=60, ignore_eos=True))
print(result.speculation.drafted, flush=True)
input()
"""


def test_an_owned_drafter_with_a_policy_object(target, drafter, tmp_path):
    class OneDraft:
        def plan(self, measured):
            return Plan("one", 1, wait_for_repairs=True, wait_for_continuations=True)

    trace = tmp_path / "trace.jsonl"
    config = {"method": "remote", "model": drafter, "policy": OneDraft(), "trace": trace}
    with LLM(target, {**config, "draft_timeout_ms": 5000}, **EXACT) as llm:
        [child] = psutil.Process().children()
        prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
        results = llm.generate(prompts, [greedy(count) for count in (30, 5, 12)])
    assert has_ended(child.pid)
    expected = [reference_greedy(target, *pair) for pair in zip(PROMPTS, (30, 5, 12), strict=True)]
    assert token_ids(results) == expected
    assert results[0].speculation.rounds == results[0].speculation.drafted > 10
    rounds = [json.loads(line) for line in trace.read_text().splitlines()]
    assert sum(sum(r["accepted"]) for r in rounds) == sum(r.speculation.accepted for r in results)
    with pytest.raises(MinispecError, match="closed"):
        llm.generate("Hello")


def test_a_script_needs_no_main_guard_and_its_drafter_dies_with_it(target, drafter, tmp_path):
    command = [sys.executable, "-c", SCRIPT, target, drafter]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        try:
            assert int(script.stdout.readline()) > 0
            [child] = psutil.Process(script.pid).children()
        finally:
            script.kill()
    eventually(lambda: has_ended(child.pid))


def test_a_drafter_that_cannot_start_says_why(target, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(MinispecError, match="drafter did not start.*'gpt2' is not supported"):
        LLM(target, {"method": "remote", "model": tmp_path}, **EXACT)
    assert not psutil.Process().children()


def test_in_process_drafting_needs_the_same_tokenizer(target, drafter, tmp_path):
    with LLM(target, {"model": drafter, "policy": "ordinary"}, **EXACT) as llm:
        assert llm.generate("Hello", greedy())[0].speculation.accepted > 0
    save_model(tmp_path, tokenizer=False)
    save_tokenizer(tmp_path, shuffled=True)
    with pytest.raises(ConfigError, match="tokenizers .* differ"):
        LLM(target, {"model": tmp_path}, **EXACT)


def test_a_bad_prompt_or_an_interrupt_leaves_the_engine_clean(target, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with LLM(target, **EXACT) as llm:
        with pytest.raises(RequestError, match="prompt 1: the prompt is empty"):
            llm.generate(["fine", {"prompt_token_ids": []}])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llm.engine.runner, "forward", interrupt)
            llm.generate(PROMPTS)
        assert not llm.engine.has_unfinished_requests() and llm.engine.pool.usage == 0
        assert token_ids(llm.generate(PROMPTS[1], greedy(4))) == [
            reference_greedy(target, PROMPTS[1], 4)
        ]


def test_a_chat_with_tools(target):
    template = (
        "{{ tools | map(attribute='function.name') | join(',') }}"
        "{% for m in messages %}|{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    )
    tools = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "yes"},
    ]
    with LLM(target, **EXACT, chat_template=template) as llm:
        [result] = llm.chat(messages, greedy(8), use_tqdm=False, tools=tools)
        pieces = list(llm.stream(messages, greedy(8), tools=tools))
    assert result.prompt == "weather,time|user:Rain?|assistant:Oslo|tool:yes"
    assert [token for piece in pieces for token in piece.token_ids] == result.outputs[0].token_ids


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_kv_block": 4}, "did you mean 'num_kv_blocks'"),
        ({"dtype": "double"}, "dtype must be 'auto', "),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "PyTorch sees"),
        ({"max_model_len": 5000}, "exceeds the 1024 positions"),
        ({"speculative_config": {"policy": "best"}}, "policy must be one of"),
        ({"speculative_config": {"num_speculative_tokens": 0}}, "greater than or equal to 1"),
        ({"speculative_config": {"method": "draft_model"}}, "needs a draft model"),
    ],
)
def test_a_bad_keyword_is_named(target, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(target, **options)
