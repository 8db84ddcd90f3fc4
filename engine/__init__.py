"""Continuous batching over token ids. The names here are the library; `docs/library.md` describes them."""

from importlib import import_module
from typing import TYPE_CHECKING

from trueodds.engine.config import EngineConfig
from trueodds.engine.errors import EngineStopped, Overloaded, StartupError
from trueodds.engine.events import Completion, EngineStats, TokenEvent, WeightVersion
from trueodds.engine.request import Adapter
from trueodds.sampling.errors import InvalidRequest
from trueodds.sampling.params import ALL_LOGPROBS, LogprobsMode, SamplingParams
from trueodds.sampling.results import TokenLogprobs

if TYPE_CHECKING:
    from trueodds.engine.async_engine import AsyncEngine
    from trueodds.engine.engine import Engine

__all__ = [
    "ALL_LOGPROBS",
    "Adapter",
    "AsyncEngine",
    "Completion",
    "Engine",
    "EngineConfig",
    "EngineStats",
    "EngineStopped",
    "InvalidRequest",
    "LogprobsMode",
    "Overloaded",
    "SamplingParams",
    "StartupError",
    "TokenEvent",
    "TokenLogprobs",
    "WeightVersion",
]

# These import torch, which takes seconds that `trueodds --help` should not.
_ON_FIRST_USE = {"Engine": "trueodds.engine.engine", "AsyncEngine": "trueodds.engine.async_engine"}


def __getattr__(name: str) -> object:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_ON_FIRST_USE[name]), name)
