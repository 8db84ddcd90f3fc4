"""vLLM's flags, and what each means here. One that we spell and read as vLLM does is not listed."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Meaning:
    """With neither words nor a refusal, the flag has no effect."""

    words: tuple[str, ...] = ()  # Our own flags that it stands for.
    reason: str = ""  # For a refusal, the way forward.
    refused: bool = False


# From a flag's values to their meaning. None is for our own flag of that name, as it was given.
Reader = Callable[[list[str]], Meaning | None]

# Where a command line says nothing, vLLM would act as if it said this.
DEFAULTS = {"--logprobs-mode": "raw_logprobs", "--generation-config": "auto", "--host": "0.0.0.0"}
# Besides our repeatable flags, these take several values at once.
LISTS = {"--served-model-name", "--limit-mm-per-prompt", "--cudagraph-capture-sizes", "--logits-processors"}
SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
}


def _as(*words: str) -> Meaning:
    return Meaning(words)


def _idle(reason: str) -> Meaning:
    return Meaning(reason=reason)


def _refused(advice: str) -> Meaning:
    return Meaning(reason=advice, refused=True)


def _by_value(otherwise: Meaning | None, known: Mapping[str, Meaning | None] | None = None) -> Reader:
    """Each key of `known` is a regular expression."""
    cases = (known or {}).items()
    return lambda values: next((meaning for case, meaning in cases if re.fullmatch(case, values[0])), otherwise)


def _renamed(ours: str) -> Reader:
    return lambda values: _as(ours, values[0])


def _number(text: str) -> str:
    """4k is 4,000 and 4K is 4,096. Anything else is left to the flag's own check."""
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?(?=[kmgt])|\d{1,9})([kmgtKMGT])", text)):
        return text
    power = "kmgt".index(found[2].lower()) + 1
    return str(round(float(found[1]) * (1000 if found[2].islower() else 1024) ** power))


def _tokens(flag: str) -> Reader:
    return lambda values: None if (count := _number(values[0])) == values[0] else _as(flag, count)


def _context(values: list[str]) -> Meaning | None:
    if values[0] in ("-1", "auto"):
        return _idle("by default the context is the model's, or as much as memory allows")
    return _tokens("--max-model-len")(values)


def _alternatives(values: list[str]) -> Meaning:
    if values == ["-1"]:
        return _idle("by default a request may ask for the whole vocabulary")
    return Meaning(("--max-logprobs", *values), "a request for more alternatives gets a 400")


def _names(values: list[str]) -> Meaning | None:
    aliases = [word for alias in values[1:] for word in ("--model-alias", alias)]
    return _as("--served-model-name", values[0], *aliases) if aliases else None


def _adapters(values: list[str]) -> Meaning | None:
    def spec(value: str) -> str:
        with suppress(ValueError, KeyError, TypeError):  # The flag's own check names the fault.
            return "{name}={path}".format_map(json.loads(value))
        return value

    specs = list(map(spec, values))
    return None if specs == values else _as(*(word for it in specs for word in ("--lora-modules", it)))


def _one_device(values: list[str]) -> Meaning:
    if values == ["1"]:
        return _idle("a model always runs on one device")
    copies = f"trueodds cluster MODEL --replicas {values[0]}"
    return _refused(f"a model must fit one device. To use more, run replicas of it: {copies}")


def _each(entry: Meaning | Reader, flags: str) -> dict[str, Meaning | Reader]:
    return {f"--{flag}": entry for flag in flags.split()}


_LEVELS = ("debug", "info", "warning", "error")
_NO_TASK = _refused("use --task generate, embed or classify")
_ALWAYS = _idle("that is always on")
_FROM_TEMPLATE = _idle("tool calls and thoughts are always parsed, in the format of the model's chat template")
_REQUEST_LOG = _idle("each request is logged in one line, without its text; --log-level warning leaves that out")
_TUNING = _idle("it tunes a part of vLLM that trueodds does not have")
_TEXT_ONLY = _idle("only text is served; a request with an image or audio gets a 400")
_FROM_CHECKPOINT = _idle("the checkpoint's own files say how it is read")
_TASK = _idle("the task is read from the checkpoint, unless --task embed or --task classify says otherwise")
_HF_FILES = _refused("the model's files for transformers are read, or a GGUF file")

# A switch has its meaning, and a flag that takes a value has a reader.
FLAGS: Mapping[str, Meaning | Reader] = {
    # Other spellings of what is here.
    "--served-model-name": _names,
    "--lora-modules": _adapters,
    "--max-model-len": _context,
    "--max-num-batched-tokens": _tokens("--max-num-batched-tokens"),
    "--kv-cache-memory-bytes": lambda values: _as("--kv-cache-memory", _number(values[0])),
    "--device-memory-utilization": _renamed("--gpu-memory-utilization"),
    "--max-num-queued-reqs": lambda values: Meaning(("--max-waiting-sequences", *values), "running ones do not count"),
    "--log-level": _by_value(
        None, {it.upper(): _as("--log-level", it) for it in _LEVELS} | {"CRITICAL": _as("--log-level", "error")}
    ),
    "--shutdown-timeout": _renamed("--drain-timeout"),
    "--disable-frontend-multiprocessing": _as("--engine-process", "off"),
    "--seed": lambda values: Meaning(("--seed", *values), "a request without a seed gets one made from this"),
    "--max-logprobs": _alternatives,
    "--dtype": _by_value(None, {"half": _as("--dtype", "float16"), "float": _as("--dtype", "float32")}),
    "--generation-config": _by_value(
        _refused("use auto for the model's own generation_config.json, or send the settings in each request"),
        {"auto|openai": None, "vllm": _as("--generation-config", "openai")},
    ),
    "--task": _by_value(None, {"embedding": _as("--task", "embed"), "score|reward": _as("--task", "classify")}),
    "--runner": _by_value(_NO_TASK, {"auto|pooling": _TASK, "generate": _as("--task", "generate")}),
    "--convert": _by_value(
        _NO_TASK, {"auto|none": _TASK, "embed": _as("--task", "embed"), "classify|reward": _as("--task", "classify")}
    ),
    "--quantization": _by_value(
        _refused("a quantized checkpoint needs no flag, and only int8 and int4 can be made while loading"),
        {"int8|int4": None, "(awq|gptq)(_marlin)?|compressed-tensors|gguf|mxfp4": _FROM_CHECKPOINT},
    ),
    # What is always done here.
    **_each(_ALWAYS, "enable-prefix-caching enable-chunked-prefill enable-prompt-tokens-details"),
    **_each(_ALWAYS, "enable-request-id-headers enable-tokenizer-info-endpoint enable-offline-docs"),
    **_each(_FROM_TEMPLATE, "enable-auto-tool-choice enable-reasoning"),
    **_each(_by_value(_FROM_TEMPLATE), "tool-call-parser reasoning-parser tool-parser-plugin reasoning-parser-plugin"),
    **_each(_REQUEST_LOG, "enable-log-requests no-enable-log-requests disable-log-requests disable-log-stats"),
    "--disable-uvicorn-access-log": _REQUEST_LOG,
    **_each(_by_value(_REQUEST_LOG), "uvicorn-log-level max-log-len"),
    **_each(_idle("steps overlap on a GPU, and need not on a CPU"), "async-scheduling no-async-scheduling"),
    "--scheduling-policy": _by_value(_idle("API keys take turns, and within a key a request's priority counts")),
    "--chat-template-content-format": _by_value(_idle("a template always gets a message's text parts joined")),
    **_each(_one_device, "tensor-parallel-size pipeline-parallel-size data-parallel-size"),
    **_each(_by_value(_HF_FILES, {"auto|hf|slow": _FROM_CHECKPOINT}), "tokenizer-mode config-format"),
    "--load-format": _by_value(_HF_FILES, {"auto|hf|pt|gguf|(fast)?safetensors|runai_streamer": _FROM_CHECKPOINT}),
    # What changes only vLLM's speed or memory.
    **_each(_TUNING, "no-enable-chunked-prefill enable-expert-parallel disable-custom-all-reduce disable-cascade-attn"),
    **_each(_by_value(_TUNING), "block-size swap-space stream-interval distributed-executor-backend max-cpu-loras"),
    **_each(_by_value(_TUNING), "compilation-config optimization-level performance-mode model-impl"),
    **_each(_by_value(_TUNING), "max-cudagraph-capture-size cudagraph-capture-sizes max-seq-len-to-capture"),
    **_each(_by_value(_TUNING), "attention-backend attention-config moe-backend guided-decoding-backend"),
    **_each(_by_value(_TUNING), "num-scheduler-steps long-prefill-token-threshold mamba-cache-mode api-server-count"),
    **_each(_by_value(_TUNING), "safetensors-load-strategy model-loader-extra-config mamba-ssm-cache-dtype"),
    **_each(_TEXT_ONLY, "language-model-only skip-mm-profiling disable-chunked-mm-input"),
    **_each(_by_value(_TEXT_ONLY), "limit-mm-per-prompt mm-processor-kwargs mm-processor-cache-gb media-io-kwargs"),
    **_each(_by_value(_TEXT_ONLY), "mm-processor-cache-type mm-encoder-tp-mode allowed-local-media-path"),
    # What is not here.
    "--no-enable-prefix-caching": _refused("the cache is always on; a request with a new cache_salt finds it empty"),
    "--kv-cache-dtype": _by_value(
        _refused("on a GPU, KV has the weights' type; on the CPU it is float32, or float16 if you ask"),
        {"auto|float16|float32": None},
    ),
    "--speculative-config": _by_value(_refused("there are no draft models; the CPU drafts by n-gram lookup, unasked")),
    "--cpu-offload-gb": _by_value(_refused("a model must fit one device; see --device cpu"), {"0": _TUNING}),
    **_each(
        _by_value(_refused("make that change in config.json, in a copy of the model's folder")),
        "hf-overrides rope-scaling rope-theta",
    ),
    "--override-generation-config": _by_value(_refused("send the settings in each request")),
    "--default-chat-template-kwargs": _by_value(
        _refused("send chat_template_kwargs in each request, or set the variables at the top of a --chat-template")
    ),
    "--return-tokens-as-token-ids": _refused("send return_tokens_as_token_ids in each request"),
    "--enable-force-include-usage": _refused("send stream_options.include_usage in each request"),
    "--logits-processors": _by_value(_refused("processors have another interface here; see --logits-processor")),
    **_each(
        _by_value(_refused("pooling is read from sentence-transformers' files; a request may set normalize")),
        "pooler-config override-pooler-config",
    ),
    "--structured-outputs-config": _by_value(_refused("grammars have one back end here, and no settings")),
    "--reasoning-config": _by_value(_refused("a thought's markers are read from the chat template")),
    "--kv-transfer-config": _by_value(_refused("KV never leaves its replica; see trueodds cluster")),
    "--enable-sleep-mode": _refused("memory is never given back; --weights-dir adds /pause and /update_weights"),
    "--enable-log-outputs": _refused("no text of a request or a reply is ever logged"),
    "--otlp-traces-endpoint": _by_value(_refused("there are no traces; see /metrics and the header x-request-id")),
    "--uds": _by_value(_refused("use --host 127.0.0.1 and --port")),
    "--disable-fastapi-docs": _refused("/docs holds no data; a proxy can hide it"),
    "--allow-credentials": _refused("there are no cookies; --allowed-origins lets a page send its key"),
    **_each(_by_value(_refused("--allowed-origins is enough")), "allowed-methods allowed-headers"),
    "--tokenizer-revision": _by_value(_refused("use --revision, or give --tokenizer a folder")),
    "--download-dir": _by_value(_refused("set the variable HF_HUB_CACHE")),
    "--hf-token": _by_value(_refused("set the variable HF_TOKEN")),
    "--root-path": _by_value(_refused("let the proxy strip the prefix")),
    **_each(
        _by_value(_refused("new weights come as files; see --weights-dir")),
        "weight-transfer-config worker-extension-cls",
    ),
}


def meaning_of(flag: str, values: list[str]) -> Meaning | None:
    entry = FLAGS.get(flag)
    return entry(values) if callable(entry) else entry
