"""The servers' command lines: vLLM's spellings, API keys and config files."""

import logging
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from minispec import ConfigError, draft
from minispec.cli import vllm
from minispec.cli.command import KEY_VARIABLES, ServerParser, speculative_config
from minispec.cli.flags import Parser, from_flags, to_flags
from minispec.config import DrafterConfig, EngineConfig, ServerConfig, SpeculativeConfig
from minispec.net import messages
from minispec.net.transport import Listener
from tests.support.servers import PATIENCE_S, Server, eventually

ROLES = {
    "serve": (EngineConfig, SpeculativeConfig, ServerConfig),
    "draft": (EngineConfig, DrafterConfig, ServerConfig),
}


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "minispec")  # and put back the level that a command sets
    for variable in KEY_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


def parser_for(role):
    parser = ServerParser(f"minispec {role}", "")
    for cls in ROLES[role]:
        parser.add_config(cls)
    return parser


def read(line, role="serve"):
    """The engine's, the drafts' and the server's settings."""
    args = parser_for(role).read(shlex.split(line))
    drafts = speculative_config(args) if role == "serve" else from_flags(DrafterConfig, args)
    return from_flags(EngineConfig, args), drafts, from_flags(ServerConfig, args)


@pytest.fixture
def refusal(capsys):
    """The one line that a mistake gets, from the parser or from a config."""

    def refusal(line, role="serve"):
        with pytest.raises((SystemExit, ConfigError)) as caught:
            read(line, role)
        assert caught.value.args != (0,)
        [message] = (capsys.readouterr().err or str(caught.value)).splitlines()
        return message

    return refusal


def test_a_vllm_command_line_means_the_same_here(caplog):
    engine, drafts, server = read(
        """Qwen/Qwen3-32B -tp 2 --max_model_len 32K --dtype half --served-model-name a_1 b
        --trust-remote-code --kv-cache-dtype auto --gpu_memory_utilization=0.85 --swap-space 4
        --enable-chunked-prefill --max-num-batched-tokens 2.5k --no-enforce-eager -pp 1 -O3
        --attention-backend FLASH_ATTN --num-gpu-blocks-override 900 --no-enable-log-requests
        --enable-auto-tool-choice --tool-call-parser hermes --api-key k1 k2 --revision v_1
        --allowed-origins '["https://A.example/", "http://localhost:3000"]'
        --speculative-config '{"model": "Qwen/Qwen3-0.6B", "num_speculative_tokens": 5,
            "draft_tensor_parallel_size": 1, "revision": "r", "enforce_eager": true}'"""
    )
    assert engine == EngineConfig(
        "Qwen/Qwen3-32B",
        tensor_parallel_size=2,
        max_model_len=32768,
        dtype="float16",
        gpu_memory_utilization=0.85,
        max_num_batched_tokens=2500,
        attention_backend="flash",
        num_kv_blocks=900,
        revision="v_1",
    )
    assert (drafts.method, drafts.num_speculative_tokens) == ("draft_model", 5)
    drafter = drafts.engine_config(engine)
    assert (drafter.model, drafter.revision, drafter.enforce_eager) == (
        "Qwen/Qwen3-0.6B",
        "r",
        True,
    )
    assert (server.model_names("m"), server.api_keys) == (("a_1", "b"), ("k1", "k2"))
    assert server.allowed_origins == ("https://a.example", "http://localhost:3000")
    assert (server.enable_auto_tool_choice, server.tool_call_parser) == (True, "hermes")
    assert len(caplog.messages) == 7
    assert "ignoring --trust-remote-code: a checkpoint's own code is never run" in caplog.messages


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("m", "--model m"),
        ("--served-model-name a --trust-remote-code m", "m --served-model-name=a"),
        ("m -tp=2 -q int8", "m --tensor-parallel-size 2 --quantization int8"),
        ("m --max-model-len 8k", "m --max-model-len 8000"),
        ("m --max-model-len 1M", "m --max-model-len 1048576"),
        ("m --max-model-len auto", "m --clip-model-len"),
        ("m --max-model-len -1", "m --clip-model-len"),
        ("m --dtype float", "m --dtype float32"),
        ("m --spec-model d --spec-tokens 2", "m --draft-model d --num-speculative-tokens 2"),
        ("""m -sc '{"model": "[ngram]"}'""", "m --spec-method ngram"),
        (
            """m -sc '{"listen": "ipc://x", "policy": "hybrid"}'""",
            "m --draft-listen ipc://x --spec-policy hybrid",
        ),
        (
            "m --speculative-config.model d.1 -sc.num_speculative_tokens=2",
            "m --draft-model d.1 --num-speculative-tokens 2",
        ),
        ("""m --draft-model d -sc '{"model": "e"}'""", "m --draft-model d"),
        ("m -sc.model 7 -sc.revision 1234e56", "m --draft-model 7 --draft-revision 1234e56"),
        ("m --allowed-origins '*'", """m --allowed-origins '["*"]'"""),
        ("m --served-model-name a --served-model-name b", "m --served-model-name b"),
    ],
)
def test_two_spellings(one, other):
    assert read(one) == read(other)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name a model first"),
        ("--served-model-name a m", "name a model first"),
        ("m --model n", "two models are named"),
        ("m --enforce-eager true", "'true' follows no flag"),
        ("m --max-model-len 8kb", "like 8192, 8K or 8.5k"),
        ("m --max-model-len 0.0001k", "no whole number"),
        ("m --max-model-len 0", "--max-model-len must be greater than or equal to 2"),
        ("m --max-modle-len 8", "did you mean --max-model-len?"),
        ("m --max-model 8", "did you mean --max-model-len?"),
        ("m --enable-sleep-mode", "has no flag --enable-sleep-mode; if it is vLLM's, leave it out"),
        ("m --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype: invalid choice"),
        ("m --swap-space --port 1", "--swap-space needs a value"),
        ("m -pp 2", "only --tensor-parallel-size splits"),
        ("m --no-enable-chunked-prefill", "always read in chunks"),
        ("m --enable-lora --lora-modules a=b", "--enable-lora is not supported: merge the adapter"),
        ("m --ssl_keyfile=k", "reverse proxy"),
        ("m --rope-theta 1", "in --hf-overrides"),
        ("m --hf-overrides [1]", "--hf-overrides must be a JSON object"),
        ("m -sc {method:ngram}", "a JSON object in single quotes"),
        ("m -sc []", "a JSON object"),
        ("m -sc.method medusa", "--spec-method must be one of remote"),
        ("m -sc.modle d", "did you mean 'model'?"),
        ("m -sc.model d -sc.draft_tensor_parallel_size 2", "run `minispec draft` with -tp"),
        ("m -sc.model d -sc.prompt_lookup_max 2", "are for method ngram"),
        ("m -sc.method ngram -sc.prompt_lookup_max 2 -sc.prompt_lookup_min 3", "at most prompt_l"),
        ("m --allowed-origins example.com", "--allowed-origins must be origins like https://"),
        ("m --allowed-origins [*]", "--allowed-origins must be"),
        ("m --allowed-origins http://a,http://b", "or a JSON list"),
        ("m --config /no/such.yaml", "cannot read the config file"),
    ],
)
def test_a_mistake_is_named_with_the_way_out(refusal, line, cause):
    assert cause in refusal(line)


def test_no_rule_for_vllm_hides_a_flag_of_ours():
    ours = {flag for role in ROLES for flag in parser_for(role).flags}
    theirs = {f"--{name}".replace("_", "-") for name in vllm.NEEDLESS}
    assert not ours & {*theirs, *vllm.RENAMED}
    assert set(vllm.RENAMED.values()) <= ours | theirs


def test_python_takes_vllms_keywords_too():
    given = {"trust_remote_code": True, "swap_space": 4, "num_gpu_blocks_override": 9}
    config = vllm.from_keywords(
        EngineConfig, {"model": "m", "dtype": "half", "max_model_len": -1, **given}
    )
    assert config == EngineConfig("m", dtype="float16", num_kv_blocks=9, clip_model_len=True)
    with pytest.raises(ConfigError, match="cpu_offload_gb=4 is not supported"):
        vllm.from_keywords(EngineConfig, {"model": "m", "cpu_offload_gb": 4})
    with pytest.raises(ConfigError, match="enable_lora is not supported: merge"):
        vllm.from_keywords(EngineConfig, {"model": "m", "enable_lora": True})


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, [4, 3, 2]),
        ({"prompt_lookup_max": 1}, [1]),
        ({"prompt_lookup_min": 6}, [6]),
        ({"prompt_lookup_min": 3, "prompt_lookup_max": 5}, [5, 4, 3]),
    ],
)
def test_the_sizes_of_prompt_lookup(given, sizes):
    assert list(SpeculativeConfig.from_dict({"method": "ngram", **given}).ngram_sizes) == sizes


@pytest.mark.parametrize(
    "config",
    [
        ServerConfig(served_model_name="x", api_key="-k"),
        ServerConfig(served_model_name=["x", "y"], allowed_origins=["http://a", "http://b"]),
        EngineConfig("m", enable_prefix_caching=False, chat_template="--a_b={{ c }}\n"),
    ],
)
def test_a_config_survives_its_flags(config):
    parser = Parser()
    parser.add_config(type(config))
    assert from_flags(type(config), parser.parse_args(to_flags(config))) == config


@pytest.mark.parametrize(
    ("environment", "flags", "keys"),
    [
        ({}, "", ()),
        ({"VLLM_API_KEY": "v\n"}, "", ("v",)),
        ({"VLLM_API_KEY": "v", "MINISPEC_API_KEY": "m"}, "", ("m",)),
        ({"VLLM_API_KEY": "v", "MINISPEC_API_KEY": ""}, "", ("v",)),
        ({"VLLM_API_KEY": ""}, "--api-key ' f ' f", ("f",)),
        ({"VLLM_API_KEY": "v"}, "--api-key f", ("f",)),
    ],
)
@pytest.mark.parametrize("role", ROLES)
def test_where_the_api_key_comes_from(monkeypatch, role, environment, flags, keys):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    assert read(f"m {flags}", role)[2].api_keys == keys


@pytest.mark.parametrize(
    ("environment", "flags", "cause"),
    [
        ({}, "--api-key ''", "--api-key must not be empty"),
        ({}, "--api-key sesame ' '", "--api-key must not be empty"),
        ({"VLLM_API_KEY": "v"}, "--api-key=", "--api-key must not be empty"),
        ({}, "--api-key=first sesame", "may be an API key follows no flag"),
        ({"VLLM_API_KEY": ""}, "", "VLLM_API_KEY is empty"),
        ({"MINISPEC_API_KEY": "\n"}, "", "MINISPEC_API_KEY is empty"),
        ({"VLLM_API_KEY": "sesame\nsecond"}, "", "--api-key must be one line"),
    ],
)
@pytest.mark.parametrize("role", ROLES)
def test_a_bad_key_stops_the_server_and_is_not_shown(
    monkeypatch, refusal, role, environment, flags, cause
):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    message = refusal(f"m {flags}", role)
    assert cause in message and "sesame" not in message


@pytest.mark.parametrize(
    ("saved", "keys"),
    [
        ("api-key: |\n  sesame\n", ("sesame",)),
        ("api-key:\n- >\n  sesame\n- 'null'\n", ("sesame", "null")),
        ("api-key: [sesame, --no-enforce-eager]\n", ("sesame", "--no-enforce-eager")),
    ],
)
def test_a_files_keys_are_what_a_client_sends(tmp_path, saved, keys):
    (file := tmp_path / "serve.yaml").write_text(saved)
    assert read(f"m --config {file}")[2].api_keys == keys


def test_a_file_can_turn_prompt_token_details_off(tmp_path):
    (file := tmp_path / "serve.yaml").write_text("enable-prompt-tokens-details: false\n")
    assert read("m --enable-prompt-tokens-details")[2].enable_prompt_tokens_details
    assert not read(f"m --config {file}")[2].enable_prompt_tokens_details


SETTINGS = """\
# für das Team
model: from/file
served-model-name: [modèle, no]
max_model_len: 8K
api-key: 0123
simulated-pass-ms: 1:20
enforce-eager: Yes
enable-prefix-caching: false
trust-remote-code: true
seed: null
allowed-origins:
  - https://a.example
allowed-methods: ["*"]
num-speculative-tokens: 3
speculative-config:
  method: ngram
  prompt_lookup_max: 5
"""
SAME_AS_SETTINGS = """from/file --served-model-name modèle no --max-model-len 8192 --api-key 0123
--simulated-pass-ms 1:20 --enforce-eager --no-enable-prefix-caching --num-speculative-tokens 3
--allowed-origins https://a.example -sc '{"method": "ngram", "prompt_lookup_max": 5}'"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_config_file_however_it_was_saved(tmp_path, encoding, line_end):
    (file := tmp_path / "serve.yaml").write_text(SETTINGS, encoding, newline=line_end)
    assert read(f"--config {file}") == read(SAME_AS_SETTINGS)


def test_flags_beat_the_file(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(SETTINGS, "utf-8")
    flags = "--no-enforce-eager --allowed-origins http://b -sc.num_speculative_tokens 7"
    engine, drafts, server = read(f"typed {flags} --max-model-len auto --config {file}")
    assert (engine.model, engine.enforce_eager, engine.max_model_len) == ("typed", False, None)
    assert (drafts.num_speculative_tokens, drafts.prompt_lookup_max) == (7, 5)
    assert (server.allowed_origins, server.api_keys) == (("http://b",), ("0123",))


def test_a_second_file_adds_to_the_first(tmp_path):
    (tmp_path / "1").write_text("api-key: k\nport: 1\n")
    (tmp_path / "2").write_text("port: 2\n")
    assert read(f"m --config {tmp_path}/1 --config {tmp_path}/2") == read("m --api-key k --port 2")


def test_a_drafters_file_lists_its_targets(tmp_path):
    (file := tmp_path / "draft.yaml").write_text("target:\n- ipc://a\n- tcp://[::1]:5600\n")
    assert read(f"m --config {file}", "draft")[1].target == ["ipc://a", "tcp://[::1]:5600"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"port: 1\nprot: 2\n", "line 2: minispec serve has no flag --prot; did you mean --port?"),
        (b"\nport: many\n", "line 2: argument --port: invalid int value"),
        (b"max_num_seqs: 1\nmax-num-seqs: 2\n", "line 2: max-num-seqs is given twice"),
        (b"api-key:\n", "line 1: api-key has no value"),
        (b"api-key: *hunter2\n", "line 1: quote a value that starts with *"),
        (b"api-key: []\n", "line 1: api-key has no value"),
        (b"api-key: [hunter2, null]\n", "line 1: item 2 of api-key is null"),
        (b"api-key:\n-\n- hunter2\n", "line 1: item 1 of api-key is null"),
        (b"speculative-config: &a\n  model: *a\n", "line 2: it is nested too deeply, or refers"),
        (b"api-key: &a [*a]\n", "line 1: it is nested too deeply"),
        (b"api-key: " + b"[" * 5000, "nested too deeply"),
        (b"enforce-eager: maybe\n", "line 1: enforce-eager must be true or false"),
        (b"enable-lora: true\n", "line 1: --enable-lora is not supported"),
        (b"speculative-config:\n\tmodel: d\n", "line 2: while scanning for the next token"),
        (b"api-key: hunter2: x\n", "line 1: mapping values are not allowed here"),
        (b"--port 8000\n", "like `port: 8000`"),
        (b"config: other.yaml\n", "cannot name another"),
        (b"host: [a, b]\n", "line 1: host takes one value"),
        ("served-model-name: modèle\n".encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: value[:32] if isinstance(value, str) else "",
)
def test_a_mistake_in_the_file_is_named_with_its_line(tmp_path, refusal, saved, cause):
    (file := tmp_path / "serve.yaml").write_bytes(saved)
    message = refusal(f"m --config {file}")
    assert cause in message and str(file) in message and "hunter2" not in message


def test_the_log_level(caplog):
    read("m --trust-remote-code --log-level WARNING")
    assert not caplog.messages and logging.getLogger("minispec").level == logging.WARNING


def test_a_drafters_name(refusal):
    assert draft.default_name("gpu7", 8001) == "gpu7:8001"
    long = draft.default_name("drafter-" + "x" * 50 + "-7f9c4", 8001)
    assert len(long) == 64 and re.fullmatch(r"drafter-x+~x+-7f9c4:8001", long)
    assert "--drafter-name must be at most 64" in refusal(f"m --drafter-name {'x' * 65}", "draft")


@pytest.mark.parametrize(
    ("words", "start"),
    [
        ("--version", r"minispec \d+\.\d+"),
        ("serve --help", "usage: minispec serve MODEL"),
        ("draft --help", "usage: minispec draft MODEL"),
        ("bench plan --help", "usage: minispec bench plan"),
    ],
)
def test_help_comes_without_torch(words, start):
    command = [sys.executable, "-X", "importtime", "-m", "minispec", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=True)
    assert re.match(start, done.stdout)
    assert "minispec.cli.flags" in done.stderr and not re.search(r"\btorch\b", done.stderr)


def test_a_served_drafter_needs_the_environments_key_and_greets_with_its_name(drafter, tmp_path):
    (file := tmp_path / "draft.yaml").write_text("served-model-name: [first, second]\n")
    listener = Listener("tcp://127.0.0.1:*")
    flags = ["--config", file, "--target", listener.address, "--trust-remote-code"]
    env = {**os.environ, "VLLM_API_KEY": "hunter2"}
    launcher = ["-m", "minispec", "draft"]
    with Server("draft", drafter, *flags, launcher=launcher, env=env) as server, closing(listener):
        assert server.get("/v1/models").status_code == 401
        server.http.headers["Authorization"] = "Bearer hunter2"
        assert [each["id"] for each in server.get("/v1/models").json()["data"]] == [
            "first",
            "second",
        ]
        assert server.complete([5, 6], 1, model="second")["model"] == "first"
        name = draft.default_name(socket.gethostname(), server.url.rpartition(":")[2])
        assert repr(name) in server.log and "hunter2" not in server.log
        [(_, frame), *_] = eventually(lambda: listener.poll(1))
        assert messages.decode(frame)[1].name == name
