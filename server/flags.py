"""Every flag, declared once: typer takes each class as a command. A field `max_n` is `--max-n` and `TRUEODDS_MAX_N`."""

import inspect
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic import ByteSize, Field, TypeAdapter

from trueodds.engine import LogprobsMode, StartupError
from trueodds.engine.config import Arithmetic, Device, DType, EngineConfig, KVCacheDType, Quantization, Task
from trueodds.server.config import Limits, ServerConfig
from trueodds.server.text.dates import parse_date

Config = TypeVar("Config")

DEFAULT_WINDOW = 2048


class _Size(ByteSize):
    byte_sizes = ByteSize.byte_sizes | {f"{unit}i": ByteSize.byte_sizes[f"{unit}ib"] for unit in "kmgt"}  # Kubernetes'.
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"  # Otherwise "1,5GB" would pass for one byte.


def _size(text: str) -> int:
    try:
        return int(TypeAdapter(Annotated[_Size, Field(gt=0)]).validate_python(text))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GB.") from None


def _date(text: str) -> datetime:
    try:
        return parse_date(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _panel(title: str | None) -> Callable[..., Any]:
    """A switch states its name, or typer would give it a --no- twin."""
    return lambda help, *name, **more: typer.Option(*name, help=help, rich_help_panel=title, show_envvar=False, **more)


def _bytes(default: int | None = None) -> dict[str, Any]:
    return {"parser": _size, "metavar": "SIZE", "show_default": default and f"{default // 2**20}MiB"}


_plain = _panel(None)
_model = _panel("Model")
_engine = _panel("Engine")
_sampling = _panel("Sampling")
_training = _panel("Adapters and training")
_network = _panel("Network and access")
_operation = _panel("Operation")
_limit = _panel("Limits")
_cluster = _panel("Cluster")
_MODEL_HELP = "A Hugging Face name, a folder, a GGUF file, or REPO:Q4_K_M for one on the hub."
_MODEL = typer.Argument(help=_MODEL_HELP, metavar="MODEL", envvar="TRUEODDS_MODEL")
_COUNT = {"min": 1, "metavar": "N"}
_SECONDS = {"min": 0.001, "max": 86_400, "metavar": "SECONDS"}
_FILE = {"exists": True, "dir_okay": False, "metavar": "FILE"}


@dataclass(frozen=True, kw_only=True)
class EngineFlags:
    """For every command that loads one model."""

    model: Annotated[str, _MODEL]

    revision: Annotated[str | None, _model("The branch, tag or commit to load.", metavar="REF")] = None
    tokenizer: Annotated[
        str | None, _model("A Hugging Face name or a folder, whose tokenizer replaces the model's.", metavar="NAME")
    ] = None
    trust_remote_code: Annotated[bool, _model("Run Python code that comes with the model.", "--trust-remote-code")] = (
        False
    )
    dtype: Annotated[
        DType, _model("The weights' width: bfloat16, float16, float32, or auto for the checkpoint's.", metavar="TYPE")
    ] = EngineConfig.dtype
    quantization: Annotated[
        Quantization | None, _model("Quantize the weights while loading, on the CPU: int8 or int4.", metavar="TYPE")
    ] = None

    device: Annotated[Device, _engine("cpu, cuda, or auto for a GPU if there is one.", metavar="KIND")] = (
        EngineConfig.device
    )
    arithmetic: Annotated[
        Arithmetic | None,
        _engine(
            "The CPU's matrix products: fp32 (the default), bf16, or int8, which quantizes floats.", metavar="KIND"
        ),
    ] = None
    kv_cache_dtype: Annotated[
        KVCacheDType,
        _engine("On the CPU: float32, float16, or auto for float16 with bf16 or int8 arithmetic.", metavar="TYPE"),
    ] = EngineConfig.kv_cache_dtype
    threads: Annotated[int | None, _engine("CPU threads. Default: the cores that the cgroup allows.", **_COUNT)] = None
    kv_cache_memory: Annotated[
        int | None, _engine("The memory for KV and recurrent states. Default: from what is free.", **_bytes())
    ] = None
    cpu_memory: Annotated[
        int | None,
        _engine("The memory that one replica may take on the CPU. Default: its share of what is free.", **_bytes()),
    ] = None
    max_num_seqs: Annotated[
        int | None, _engine("Sequences that run at once. Default: by device, and by the states that fit.", **_COUNT)
    ] = None
    max_num_batched_tokens: Annotated[int | None, _engine("Tokens in one step. Default: by device.", **_COUNT)] = None
    gpu_memory_utilization: Annotated[float, _engine("The share of the GPU's memory to use.", metavar="SHARE")] = (
        EngineConfig.gpu_memory_utilization
    )
    enforce_eager: Annotated[bool, _engine("Use no CUDA graphs.", "--enforce-eager")] = False
    exact: Annotated[bool, _engine("Same request, same bits on a GPU too. The CPU always gives that.", "--exact")] = (
        False
    )

    def _fill(self, config: Callable[..., Config], **derived: Any) -> Config:
        """Builds `config` from the flags that have its fields' names."""
        wanted = inspect.signature(config).parameters
        return config(**{name: value for name, value in vars(self).items() if name in wanted} | derived)


@dataclass(frozen=True, kw_only=True)
class PipelineFlags(EngineFlags):
    """For the commands that answer requests."""

    task: Annotated[
        Task, _model("generate, embed, classify, or auto for what the checkpoint is made for.", metavar="TASK")
    ] = EngineConfig.task
    served_model_name: Annotated[str | None, _model("The model's name in the API. Default: MODEL.", metavar="NAME")] = (
        None
    )
    model_alias: Annotated[
        list[str] | None, _model("Another name that a request may give it. Repeatable.", metavar="NAME")
    ] = None
    max_model_len: Annotated[
        int | None, _model("The context, in tokens. Default: the model's, if memory allows.", **_COUNT)
    ] = None
    chat_template: Annotated[
        str | None, _model("A Jinja file, or its source, in place of the model's template.", metavar="FILE")
    ] = None
    template_date: Annotated[
        datetime | None,
        _model("The date that a chat template prints. Default: now, in UTC.", parser=_date, metavar="DATE"),
    ] = None
    trust_special_tokens: Annotated[
        bool, _model("Let chat messages spell special tokens.", "--trust-special-tokens")
    ] = False

    no_speculation: Annotated[
        bool, _engine("Draft no tokens by n-gram lookup. Drafts never change a bit.", "--no-speculation")
    ] = False
    engine_process: Annotated[
        Literal["auto", "on", "off"],
        _engine("Give the engine a process of its own: on, off, or auto for on a GPU.", metavar="WHEN"),
    ] = "auto"

    logprobs_mode: Annotated[
        LogprobsMode, _sampling(f"For requests that name none: {', '.join(LogprobsMode)}.", metavar="MODE")
    ] = ServerConfig.logprobs_mode
    generation_config: Annotated[
        Literal["openai", "auto"], _sampling("Sampling defaults: OpenAI's, or the model's generation_config.json.")
    ] = ServerConfig.generation_config
    logits_processor: Annotated[
        list[str] | None, _sampling("Register NAME=module:Class or NAME=file.py:Class. Repeatable.", metavar="SPEC")
    ] = None
    default_logits_processor: Annotated[
        list[str] | None,
        _sampling("Apply NAME, or NAME=JSON with arguments, to every request. Repeatable.", metavar="SPEC"),
    ] = None
    ignore_foreign_fields: Annotated[
        bool,
        _sampling(
            "Ignore another server's field that cannot be honoured, in place of a 400.", "--ignore-foreign-fields"
        ),
    ] = False

    enable_lora: Annotated[bool, _training("Keep room for LoRA adapters.", "--enable-lora")] = False
    lora_modules: Annotated[
        list[str] | None,
        _training("NAME=PATH: a PEFT folder or a hub name. Implies --enable-lora. Repeatable.", metavar="SPEC"),
    ] = None
    max_loras: Annotated[int, _training("Adapters that are loaded at once.", **_COUNT)] = EngineConfig.max_loras
    max_lora_rank: Annotated[int, _training("An adapter's highest rank.", **_COUNT)] = EngineConfig.max_lora_rank
    return_sampling_mask: Annotated[
        bool, _training("Give sampling masks unasked, and a /version that TRL accepts.", "--return-sampling-mask")
    ] = False

    step_timeout: Annotated[
        float, _operation("A step that takes this long has hung: the server logs its stack, and exits.", **_SECONDS)
    ] = ServerConfig.step_timeout
    log_format: Annotated[Literal["text", "json"], _operation("The form of the log, on standard error.")] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        _operation("debug, info, warning or error. Requests are logged at info.", metavar="LEVEL"),
    ] = "info"

    max_body_bytes: Annotated[int, _limit("A request's body.", **_bytes(Limits.max_body_bytes))] = Limits.max_body_bytes
    max_json_depth: Annotated[int, _limit("Levels of JSON nesting.", max=200, **_COUNT)] = Limits.max_json_depth
    max_json_items: Annotated[int, _limit("Strings, arrays and objects in a body.", **_COUNT)] = Limits.max_json_items
    max_n: Annotated[int, _limit("n, and best_of.", **_COUNT)] = Limits.max_n
    max_choices: Annotated[int, _limit("Prompts × n; inputs to embed, rank or classify.", **_COUNT)] = (
        Limits.max_choices
    )
    max_stop_strings: Annotated[int, _limit("Stop strings in a request.", **_COUNT)] = Limits.max_stop_strings
    max_stop_length: Annotated[int, _limit("Characters in a stop, bad word or banned string.", **_COUNT)] = (
        Limits.max_stop_length
    )
    max_bad_words: Annotated[int, _limit("Bad words, and banned strings.", **_COUNT)] = Limits.max_bad_words
    max_banned_text: Annotated[int, _limit("Characters in all banned strings.", **_COUNT)] = Limits.max_banned_text
    max_logprobs: Annotated[
        int | None, _limit("Alternatives for a token. Default: the vocabulary.", min=0, hidden=True)
    ] = None
    max_logprob_entries: Annotated[int, _limit("Choices × scored tokens × (alternatives + 1).", **_COUNT)] = (
        Limits.max_logprob_entries
    )
    max_sampling_mask_ids: Annotated[int, _limit("Ids in all of a request's sampling masks.", **_COUNT)] = (
        Limits.max_sampling_mask_ids
    )
    max_continuations: Annotated[int, _limit("Continuations in a scoring or decisions request.", **_COUNT)] = (
        Limits.max_continuations
    )
    max_grammar_bytes: Annotated[int, _limit("A schema or grammar.", **_bytes(Limits.max_grammar_bytes))] = (
        Limits.max_grammar_bytes
    )
    max_grammar_seconds: Annotated[float, _limit("Compiling a schema or grammar.", **_SECONDS)] = (
        Limits.max_grammar_seconds
    )
    max_waiting_sequences: Annotated[int, _limit("The queue; beyond it, requests get 429.", **_COUNT)] = (
        Limits.max_waiting_sequences
    )
    max_request_memory: Annotated[
        int | None, _limit("All open requests' bodies and unread output. Default: from what is free.", **_bytes())
    ] = None

    def __post_init__(self) -> None:
        for module in self.lora_modules or ():
            if not re.fullmatch(r"[^=]+=.+", module):
                raise StartupError(f"--lora-modules takes NAME=PATH, not {module!r}.")

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    def engine_config(self) -> EngineConfig:
        return self._fill(
            EngineConfig, speculation=not self.no_speculation, enable_lora=self.enable_lora or bool(self.lora_modules)
        )

    def server_config(self) -> ServerConfig:
        return self._fill(
            ServerConfig,
            served_model_name=self.model_name,
            model_aliases=tuple(self.model_alias or ()),
            chat_template=self._chat_template_source(),
            lora_modules=tuple(module.partition("=")[::2] for module in self.lora_modules or ()),
            limits=self.limits(),
        )

    def limits(self) -> Limits:
        return self._fill(Limits)

    def _chat_template_source(self) -> str | None:
        if self.chat_template is None or "{" in self.chat_template:
            return self.chat_template
        try:
            saved = Path(self.chat_template).expanduser().read_bytes()
            source = saved.decode(json.detect_encoding(saved))  # A byte order mark would open every prompt.
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"Cannot read --chat-template as a file in UTF-8: {error}.") from error
        if not re.search(r"\{[{%]", source) or re.match(r'\s*\{\s*"', source):
            raise StartupError(f"--chat-template {self.chat_template} must hold a Jinja template, and nothing else.")
        return source


@dataclass(frozen=True, kw_only=True)
class ServeFlags(PipelineFlags):
    """Serve a model over OpenAI's API. vLLM's command lines and config files are read too."""

    seed: Annotated[
        int | None, _sampling("Requests without a seed get theirs from this, in their order of arrival.", hidden=True)
    ] = None

    weights_dir: Annotated[
        Path | None,
        _training(
            "Add the routes that pause, and that load adapters and weights from inside it.",
            exists=True,
            file_okay=False,
            metavar="DIR",
        ),
    ] = None
    admin_key: Annotated[
        list[str] | None, _training("A bearer token that those routes need. Repeatable.", metavar="KEY")
    ] = field(default=None, repr=False)

    host: Annotated[str, _network("The address to listen on.", metavar="ADDRESS")] = "127.0.0.1"
    port: Annotated[int, _network("The port to listen on; 0 takes a free one.", min=0, max=65535, metavar="N")] = 8000
    api_key: Annotated[
        list[str] | None, _network("A bearer token that requests must carry. Repeatable.", metavar="KEY")
    ] = field(default=None, repr=False)
    allowed_origins: Annotated[
        list[str] | None,
        _network("A foreign site whose pages may call the API; * is any. Repeatable.", metavar="ORIGIN"),
    ] = None
    ssl_certfile: Annotated[Path | None, _network("Serve HTTPS with this PEM certificate chain.", **_FILE)] = None
    ssl_keyfile: Annotated[Path | None, _network("The certificate's private key.", **_FILE)] = None
    ssl_ca_certs: Annotated[Path | None, _network("Require client certificates from these CAs.", **_FILE)] = None
    no_playground: Annotated[bool, _network("Serve no playground page at /.", "--no-playground")] = False

    client_timeout: Annotated[
        float, _operation("Drop a client that takes this long to send a request, or to read on.", **_SECONDS)
    ] = 75.0  # Above the 60 s for which load balancers commonly keep an idle connection.
    drain_timeout: Annotated[
        float, _operation("How long open requests may run after SIGTERM.", min=0, metavar="SECONDS")
    ] = 25.0  # Below the 30 s after which Kubernetes kills by default.

    max_stored_response_bytes: Annotated[
        int, _limit("All that /v1/responses keeps.", **_bytes(Limits.max_stored_response_bytes))
    ] = Limits.max_stored_response_bytes
    max_unread_tokens: Annotated[int, _limit("Tokens held for a client that has stopped reading.", **_COUNT)] = (
        Limits.max_unread_tokens
    )
    max_memory_per_key: Annotated[
        int | None, _limit("One API key's part of --max-request-memory. Default: any.", **_bytes())
    ] = None
    max_requests_per_key: Annotated[int | None, _limit("One API key's open requests. Default: any.", **_COUNT)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, keys in (("--api-key", self.api_key), ("--admin-key", self.admin_key)):
            if not all(re.fullmatch(r"\S+", key) for key in keys or ()):
                raise StartupError(f"An {flag} must not be empty or hold spaces.")
        if self.admin_key and self.weights_dir is None:
            raise StartupError("--admin-key guards only the routes that --weights-dir adds. --api-key guards the rest.")
        if self.ssl_certfile is None and (self.ssl_keyfile or self.ssl_ca_certs):
            raise StartupError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile.")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
                raise StartupError(
                    f"--allowed-origins takes * or an origin such as https://example.com, not {origin!r}."
                )

    @property
    def origins(self) -> list[str]:
        """The allowed origins, as browsers spell them. vLLM's JSON list and a list with commas are read too."""
        named = re.findall(r"""[^\s,"']+""", " ".join(entry.strip("[ ]") for entry in self.allowed_origins or ()))
        return [origin.lower().removesuffix("/") for origin in named]


@dataclass(frozen=True, kw_only=True)
class ClusterFlags(ServeFlags):
    """Serve several replicas of a model behind one address, on Ray Serve."""

    replicas: Annotated[int, _cluster("Engine replicas; with --max-replicas, the fewest.", **_COUNT)] = 2
    max_replicas: Annotated[int | None, _cluster("Add replicas under load, up to this many.", **_COUNT)] = None
    max_ongoing_requests: Annotated[
        int | None,
        _cluster("Requests in a replica before the next takes over. Default: 32, or 256 on a GPU.", **_COUNT),
    ] = None
    ray_address: Annotated[
        str | None,
        _cluster("A running Ray cluster, or auto. Default: a private one on this machine.", metavar="ADDRESS"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise StartupError(f"--max-replicas must be at least --replicas ({self.replicas}).")
        if self.weights_dir:
            raise StartupError(
                "A cluster takes no --weights-dir, since an update would reach only one replica. "
                "Use trueodds serve, or fixed adapters with --lora-modules."
            )
        if self.seed is not None:
            raise StartupError("Drop --seed: all replicas would make the same draws. Send a seed in each request.")
        if self.ssl_ca_certs:
            raise StartupError("Ray Serve cannot require client certificates; use a proxy in place of --ssl-ca-certs.")


@dataclass(frozen=True, kw_only=True)
class BatchFlags(PipelineFlags):
    """Answer a file of requests in OpenAI's batch format, without a server. Run it again to go on after a stop."""

    input_file: Annotated[Path, _plain("The requests, one on each line.", "-i", "--input-file", **_FILE)]
    output_file: Annotated[
        Path,
        _plain("The results. Those that it holds are kept.", "-o", "--output-file", dir_okay=False, metavar="FILE"),
    ]
    seed: Annotated[int, _plain("A request without a seed gets one made from this.", metavar="N")] = 0

    def limits(self) -> Limits:
        """No line may depend on another's response, or fail because the disk was slow."""
        return self._fill(Limits, max_stored_response_bytes=0, max_unread_tokens=sys.maxsize)


@dataclass(frozen=True, kw_only=True)
class PerplexityFlags(EngineFlags):
    """Measure a model's perplexity and bits per byte on documents of any length."""

    file: Annotated[
        Path, typer.Argument(help="A text in UTF-8, or a .jsonl file with a document on each line.", **_FILE)
    ]
    window: Annotated[
        int | None,
        _plain(f"Tokens the model sees at once. Default: its context, up to {DEFAULT_WINDOW}.", min=2, metavar="N"),
    ] = None
    stride: Annotated[int | None, _plain("Tokens by which each window moves on. Default: half a window.", **_COUNT)] = (
        None
    )
    bos: Annotated[
        Literal["auto", "on", "off"],
        _plain("Begin each window with BOS: on, off, or auto for if the tokenizer adds one.", metavar="WHEN"),
    ] = "auto"
    text_field: Annotated[
        str | None, _plain("Read FILE as JSONL, with the text under this key. Default for .jsonl: text.", metavar="KEY")
    ] = None
    json: Annotated[bool, _plain("Print the result as JSON.", "--json")] = False
    per_document: Annotated[
        bool, _plain("Before that, print a line of JSON for each document. Implies --json.", "--per-document")
    ] = False

    def engine_config(self) -> EngineConfig:
        return self._fill(EngineConfig, task="generate", max_model_len=self.window, speculation=False)


_both, _second = _panel("Both models"), _panel("MODEL_B alone")


@dataclass(frozen=True, kw_only=True)
class CompareFlags:
    """Measure on a text how far MODEL_B's odds are from MODEL_A's: what a quantized file costs, for one."""

    model_a: Annotated[str, typer.Argument(help=f"The reference. {_MODEL_HELP}", metavar="MODEL_A")]
    model_b: Annotated[str, typer.Argument(help="The model to judge, with the same vocabulary.", metavar="MODEL_B")]
    text: Annotated[Path, typer.Option(help="A text in UTF-8.", **_FILE)]
    context: Annotated[int, typer.Option(help="The text is read in windows of so many tokens.", min=2, metavar="N")] = (
        512
    )
    max_tokens: Annotated[int | None, typer.Option(help="Score only so many. Default: all.", **_COUNT)] = None
    json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False

    tokenizer: Annotated[str | None, _both("A tokenizer in place of the models' own.", metavar="NAME")] = None
    trust_remote_code: Annotated[bool, _both("Run Python code that comes with them.", "--trust-remote-code")] = False
    device: Annotated[Device, _both("cpu, cuda, or auto for a GPU if there is one.", metavar="KIND")] = "auto"
    threads: Annotated[int | None, _both("CPU threads.", **_COUNT)] = None
    kv_cache_memory: Annotated[int, _both("The memory for each one's KV.", **_bytes(2**30))] = 2**30

    dtype: Annotated[DType, _second("As for serve.", metavar="TYPE")] = EngineConfig.dtype
    quantization: Annotated[Quantization | None, _second("As for serve.", metavar="TYPE")] = None
    arithmetic: Annotated[Arithmetic | None, _second("As for serve.", metavar="KIND")] = None


@dataclass(frozen=True, kw_only=True)
class ChatFlags:
    """Talk to a running server, with each token shaded by the odds that it was drawn with."""

    url: Annotated[str, _plain("The server's address.", "--url", metavar="URL")] = "http://127.0.0.1:8000"
    api_key: Annotated[
        str | None, _plain("Its key. Default: the first in TRUEODDS_API_KEY.", metavar="KEY", envvar="TRUEODDS_API_KEY")
    ] = field(default=None, repr=False)
    model: Annotated[
        str | None, _plain("An adapter's name. Default: the served model.", "--model", "--model-name", metavar="NAME")
    ] = None
    system_prompt: Annotated[str | None, _plain("Opens the conversation.", metavar="TEXT")] = None
    quick: Annotated[
        str | None,
        _plain("Send this, in place of typed or piped input.", "-q", "--quick", metavar="TEXT"),
    ] = None

    temperature: Annotated[float | None, _sampling("From 0 to 2. Default: the server's.", metavar="T")] = None
    top_p: Annotated[float | None, _sampling("From 0 to 1. Default: the server's.", metavar="P")] = None
    max_tokens: Annotated[int | None, _sampling("In a reply. Default: the rest of the context.", **_COUNT)] = None
    seed: Annotated[int | None, _sampling("With one, the same conversation gets the same replies.", metavar="N")] = None

    def sampling_fields(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in ("temperature", "top_p", "max_tokens", "seed")}
