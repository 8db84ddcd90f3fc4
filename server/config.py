"""What the operator decides about the HTTP side."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from trueodds.engine import InvalidRequest, LogprobsMode


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def as_flags(message: str) -> str:
    """The engine's `message`, with flags in place of its own settings."""
    message = message.replace("AsyncEngine.max_waiting", "AsyncEngine.max_waiting_sequences")
    return re.sub(r"(?:EngineConfig|AsyncEngine)\.(\w+)(=?)", lambda it: flag_of(it[1]) + " " * len(it[2]), message)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each field is the flag of the same name: `max_n` is `--max-n`."""

    max_body_bytes: int = 32 * 2**20
    max_json_depth: int = 128
    max_json_items: int = 1_000_000  # Strings, arrays and objects.
    max_n: int = 128  # Also bounds `best_of`.
    max_choices: int = 2048  # Prompts × n.
    max_stop_strings: int = 64
    max_stop_length: int = 1024  # Also bounds a bad word, and a banned string.
    max_bad_words: int = 4096  # Also bounds the banned strings.
    max_banned_text: int = 65_536  # Characters in all of them.
    max_logprobs: int | None = None  # Alternatives for one token.
    max_logprob_entries: int = 4_000_000
    max_sampling_mask_ids: int = 16_000_000
    max_continuations: int = 131_072
    max_grammar_bytes: int = 2**20
    max_grammar_seconds: float = 5.0
    max_stored_response_bytes: int = 64 * 2**20
    max_waiting_sequences: int = 4096
    max_unread_tokens: int = 65_536  # Held for a client that has stopped reading.
    max_request_memory: int | None = None  # For all open requests. None is what the engine's plan leaves.
    max_memory_per_key: int | None = None
    max_requests_per_key: int | None = None

    def describe(self, limit: str) -> str:
        """How a refusal names a limit: "the limit is 128 (--max-n)"."""
        return f"the limit is {getattr(self, limit)} ({flag_of(limit)})"

    def check(self, limit: str, amount: float, what: str, param: str | None) -> None:
        """Refuses an `amount` above the field named `limit`. `what` is the subject of the message."""
        if (most := getattr(self, limit)) is not None and amount > most:
            raise InvalidRequest(f"{what} is {amount}; {self.describe(limit)}.", param, "limit_exceeded")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    served_model_name: str
    model_aliases: tuple[str, ...] = ()
    logprobs_mode: LogprobsMode = LogprobsMode.PROCESSED_LOGPROBS
    generation_config: Literal["openai", "auto"] = "openai"  # Whose sampling defaults: OpenAI's or the model's.
    chat_template: str | None = None  # Jinja source, in place of the tokenizer's.
    template_date: datetime | None = None  # What a template's `strftime_now` prints, in place of the time in UTC.
    ignore_foreign_fields: bool = False
    trust_special_tokens: bool = False
    step_timeout: float = 120.0
    lora_modules: tuple[tuple[str, str], ...] = ()  # Names, each with its path.
    weights_dir: Path | None = None  # Without one, nothing that is served can change.
    return_sampling_mask: bool = False
    replicas: int = 1
    limits: Limits = field(default_factory=Limits)
