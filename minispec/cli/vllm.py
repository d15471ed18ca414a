"""vLLM's options that minispec has under another name, does not need, or lacks."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from minispec.api.errors import ConfigError
from minispec.config import SpeculativeConfig
from minispec.config.base import Config

C = TypeVar("C", bound=Config)

log = logging.getLogger(__name__)

RENAMED = {
    "-tp": "--tensor-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-cc": "--compilation-config",
    "--num-gpu-blocks-override": "--num-kv-blocks",
    "--spec-model": "--draft-model",
    "--speculative-model": "--draft-model",
    "--spec-tokens": "--num-speculative-tokens",
    "--max-num-queued-reqs": "--max-queued-requests",
    "--shutdown-timeout": "--drain-timeout-s",
}


class Needless(NamedTuple):
    """An option that can be left out, if it has one of the `values`."""

    remark: str  # why; for other values, also what to do
    values: tuple[str, ...] | None = None  # None: any
    switch: bool = False  # as a flag it has no value, and a twin with `no-`


def _switch(remark: str, only: bool | None = None) -> Needless:
    return Needless(remark, None if only is None else (str(only).lower(),), switch=True)


_NO_REMOTE_CODE = "a checkpoint's own code is never run"
_NO_REQUEST_LOG = "--enable-access-log logs requests, and never their text"
_NO_COMPILER = "nothing is compiled but CUDA graphs, which --enforce-eager turns off"
_TEXT_ONLY = "only text is served"
_GENERATION_ONLY = "only generation is served, with no embeddings or scores"
_CORS = "the --allowed-origins may use the whole API, with any header"

NEEDLESS = {
    "trust_remote_code": _switch(_NO_REMOTE_CODE),
    "code_revision": Needless(_NO_REMOTE_CODE),
    "model_impl": Needless("the model's code is minispec's own", ("auto", "vllm")),
    "config_format": Needless("config.json is read", ("auto", "hf")),
    "tokenizer_mode": Needless("transformers' fast tokenizer is used", ("auto", "hf")),
    "task": Needless(_GENERATION_ONLY, ("auto", "generate")),
    "runner": Needless(_GENERATION_ONLY, ("auto", "generate")),
    "convert": Needless(_GENERATION_ONLY, ("auto", "none")),
    "language_model_only": _switch(_TEXT_ONLY),
    "limit_mm_per_prompt": Needless(_TEXT_ONLY),
    "generation_config": Needless(
        "generation_config.json gives the defaults, and --override-generation-config changes them",
        ("auto",),
    ),
    "calculate_kv_scales": _switch("an FP8 cache's scales follow from the weights"),
    "swap_space": Needless("a preempted request is computed again, never swapped"),
    "cpu_offload_gb": Needless(
        "weights stay on their device; split a large model with --tensor-parallel-size",
        ("0", "0.0"),
    ),
    "prefix_caching_hash_algo": Needless("the prefix cache has one kind of key"),
    "enable_chunked_prefill": _switch(
        "prompts are always read in chunks of --max-num-batched-tokens", only=True
    ),
    "scheduling_policy": Needless("requests are served in order of arrival", ("fcfs",)),
    "async_scheduling": _switch("the engine decides what overlaps with a pass"),
    "pipeline_parallel_size": Needless("only --tensor-parallel-size splits a model", ("1",)),
    "data_parallel_size": Needless(
        "a server is one replica; start several behind a load balancer", ("1",)
    ),
    "distributed_executor_backend": Needless(
        "ranks are child processes; for several machines, start the server with torchrun",
        ("mp", "uni", "external_launcher"),
    ),
    "enable_expert_parallel": _switch("every rank holds a slice of each expert", only=False),
    "disable_custom_all_reduce": _switch("ranks always use torch.distributed"),
    "disable_cascade_attn": _switch("there is no cascade attention"),
    "compilation_config": Needless(_NO_COMPILER),
    "optimization_level": Needless(_NO_COMPILER),
    "max_seq_len_to_capture": Needless("CUDA graphs cover every length"),
    "guided_decoding_backend": Needless("grammars are llguidance's", ("auto", "guidance")),
    "enable_reasoning": _switch("--reasoning-parser alone turns it on"),
    "response_role": Needless("answers have the role assistant", ("assistant",)),
    "chat_template_content_format": Needless(
        "templates get a message's content as a string", ("auto", "string")
    ),
    "allowed_methods": Needless(_CORS, ('["*"]',)),
    "allowed_headers": Needless(_CORS, ('["*"]',)),
    "disable_log_requests": _switch(_NO_REQUEST_LOG, only=True),
    "enable_log_requests": _switch(_NO_REQUEST_LOG, only=False),
    "disable_uvicorn_access_log": _switch(_NO_REQUEST_LOG, only=True),
    "disable_access_log_for_endpoints": Needless(_NO_REQUEST_LOG),
    "enable_request_id_headers": _switch("every answer has an X-Request-Id"),
    "max_log_len": Needless(_NO_REQUEST_LOG),
    "uvicorn_log_level": Needless("--log-level sets the whole log's level"),
    "disable_log_stats": _switch("--log-interval-s and --log-level control the status line"),
    "use_tqdm_on_load": _switch("loading shows no progress bar"),
    "disable_fastapi_docs": _switch("there is no Swagger page", only=True),
    "disable_frontend_multiprocessing": _switch("HTTP and the engine share a process"),
    "api_server_count": Needless("HTTP and the engine share a process", ("1",)),
}

NEEDLESS_IN_PYTHON = dict.fromkeys(
    ["max_logprobs", "enable_prompt_tokens_details"], Needless("it is a setting of the server")
)

NEEDLESS_SPECULATIVE = {
    "code_revision": Needless(_NO_REMOTE_CODE),
    "draft_tensor_parallel_size": Needless(
        "a draft model is not split; to split one, run `minispec draft` with -tp", ("1",)
    ),
    "disable_by_batch_size": Needless("the policy auto stops speculating when it does not pay"),
    "disable_padded_drafter_batch": Needless("the drafter lays out its own batches"),
    "use_local_argmax_reduction": Needless("a draft model is not split"),
    "draft_sample_method": Needless("drafts are sampled as their request is"),
    "rejection_sample_method": Needless(
        "verification is always exact; for benchmarks there is synthetic_acceptance", ("standard",)
    ),
    "parallel_drafting": Needless("a head's config says how it drafts", ("false",)),
}

# What to do instead, by a pattern for the option's whole name.
LACKING = {
    r".*lora.*": "merge the adapter into the weights, and serve the result",
    r".*ssl.*|root_path|middleware|uds|allow_credentials": (
        "put a reverse proxy in front of the server"
    ),
    r"hf_config_path|rope_.*|disable_sliding_window": "set config.json's fields in --hf-overrides",
    r"trust_request_chat_template": "give the server a --chat-template",
    r"tokenizer_revision": "download that tokenizer, and give its folder as --tokenizer",
    r"hf_token": "set HF_TOKEN",
    r"device_ids": "set CUDA_VISIBLE_DEVICES, or name the first GPU with --device",
    r"kv_cache_memory_bytes": "size the pool with --num-kv-blocks",
    r"nnodes|node_rank|master_.*": "start the server with torchrun (docs/large-models.md)",
    r"data_parallel_.*|kv_transfer_config": "start whole servers behind a load balancer",
    r".*context_parallel_size": "split the model with --tensor-parallel-size",
    r"(.*_)?mm_.*|.*media.*|video_.*": f"{_TEXT_ONLY}, so leave it out",
    r"pooler_config": _GENERATION_ONLY,
    r"tool_parser_plugin|reasoning_parser_plugin": "--help lists the parsers that there are",
    r"structured_outputs_config": "grammars are llguidance's, and need no flag",
    r"logits_processors": "use logit_bias or structured_outputs in each request",
    r"enable_force_include_usage": "send stream_options.include_usage in each request",
    r"return_tokens_as_token_ids": "send return_token_ids in each request",
    r"otlp_.*|collect_detailed_traces": "read /metrics, or record rounds with --trace",
    r"log_config_file|logging_config": "set --log-level, and redirect standard error",
    r"ngram_prompt_lookup_.*": "give prompt_lookup_min and _max in --speculative-config",
    r"speculative_token_tree": "give tree_nodes; the tree's shape follows the drafter's confidence",
}


def excuse(needless: Needless, spelled: str, value: Any) -> str:
    """The log line for an option that is left out. A value that asks for more is an error."""
    if needless.values is not None and str(value).lower() not in needless.values:
        raise ConfigError(f"{spelled} is not supported: {needless.remark}")
    return f"ignoring {spelled}: {needless.remark}"


def refuse_if_lacking(name: str, spelled: str) -> None:
    for pattern, instead in LACKING.items():
        if re.fullmatch(pattern, name):
            raise ConfigError(f"{spelled} is not supported: {instead}")


def from_keywords(cls: type[C], options: Mapping[str, Any]) -> C:
    """An `EngineConfig` or a `SpeculativeConfig`, from keywords that may be vLLM's."""
    fields = {field.name for field in dataclasses.fields(cls)}
    needless = NEEDLESS_SPECULATIVE if cls is SpeculativeConfig else NEEDLESS | NEEDLESS_IN_PYTHON
    own = {}
    for name, value in options.items():
        renamed = RENAMED.get(f"--{name}".replace("_", "-"), "")[2:].replace("-", "_")
        if name in fields:
            own[name] = value
        elif renamed in fields:
            own[renamed] = value
        elif name not in needless:
            refuse_if_lacking(str(name), str(name))
            own[name] = value
        elif value is not None:
            log.info("%s", excuse(needless[name], f"{name}={value!r}", value))
    return cls.from_dict(own)
