"""What may change about a loaded model: its adapters, and its weights. Each change gets the next version number."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported, explained
from trueodds.engine.checkpoint.live_files import LiveFiles
from trueodds.engine.checkpoint.lora import read_lora
from trueodds.engine.checkpoint.update import open_update
from trueodds.engine.checkpoint.weights import Weights, dtype_name
from trueodds.engine.config import EngineConfig
from trueodds.engine.errors import EngineStopped, StartupError
from trueodds.engine.events import WeightVersion
from trueodds.engine.fingerprint import files_digest, fingerprint
from trueodds.engine.heap import release_freed_memory
from trueodds.engine.memory_plan import TOO_MANY_ADAPTERS
from trueodds.engine.models.tuned.adapters import AdapterSlots
from trueodds.engine.models.tuned.packing.update import Refiller
from trueodds.engine.request import Adapter
from trueodds.ops.protocol import Kernels
from trueodds.sampling.errors import InvalidRequest


class Update(NamedTuple):
    """New weights that have passed every check."""

    weights: Weights
    files: LiveFiles
    digest: str


class LiveWeights:
    def __init__(self, config: EngineConfig, served: Checkpoint, tuned: Refiller[Any, Any] | None) -> None:
        self._config, self._served, self._tuned = config, served, tuned
        self._numbers = count(1)
        self.takes_weights = tuned is not None
        self.whole = True  # Otherwise an update was cut short, and left a mixture of old and new weights.
        self.adapters: AdapterSlots[Any, Any] | None = None
        if tuned is not None and config.enable_lora:
            # Twice as many, since open requests keep adapters that have been unloaded or replaced.
            slots, unused = 2 * config.max_loras, tuned.packer.unused_modules
            try:
                self.adapters = AdapterSlots(tuned.decoder, slots, config.max_lora_rank, unused)
            except (MemoryError, OverflowError, torch.OutOfMemoryError) as error:
                raise StartupError(TOO_MANY_ADAPTERS) from error

    def load_adapter(self, path: str | Path, within: Path | None) -> Adapter:
        """Safe from any thread. Raises InvalidRequest or Overloaded."""
        if self.adapters is None:
            raise InvalidRequest("Adapters need EngineConfig.enable_lora.")
        with _refusing():
            lora = read_lora(path, within, self.adapters.room)
        return self.adapters.load(lora.changes, WeightVersion(next(self._numbers), lora.digest))

    def check_update(self, path: str | Path, within: Path | None) -> Update:
        """Safe from any thread. Raises InvalidRequest."""
        files = LiveFiles(within)
        with _refusing(), explained(f"Cannot use the weights in {path}"):
            if self._tuned is None:
                raise Unsupported("only a model that generates on the tuned path takes new weights. Restart with them")
            checkpoint = open_update(self._served, path, files)
            self._check_width(checkpoint.weights.dtype, self._tuned.decoder.kernels)
            self._tuned.inspect(checkpoint)
            digest = fingerprint(files_digest(checkpoint.files))
            files.check_unchanged()
        return Update(checkpoint.weights, files, digest)

    def apply(self, update: Update) -> WeightVersion:
        """Between steps. After an InvalidRequest nothing has changed; after any other error it is not `whole`."""
        assert self._tuned is not None
        with _refusing():
            update.files.check_unchanged(opened=True)
        self.whole = False
        try:
            self._tuned.refill(update.weights)
            update.files.check_unchanged(opened=True)
        except Exception as error:
            raise EngineStopped(f"An update was cut short, and left a mixture of weights: {error}") from error
        self.whole = True
        release_freed_memory()
        return WeightVersion(next(self._numbers), update.digest)

    def _check_width(self, dtype: torch.dtype, kernels: Kernels[Any, Any]) -> None:
        """A start with the new weights would round them no more than the served ones, unless it was told to."""
        served = self._served.weights.dtype
        held = cast(torch.dtype, kernels.held_format(served))
        if self._config.dtype == "auto" and dtype != served and torch.promote_types(dtype, held) != held:
            theirs, ours = dtype_name(dtype), dtype_name(held)
            raise Unsupported(
                f"they are {theirs}, and would be rounded to the served {ours}. Save them as {ours}, "
                f"or start with EngineConfig.dtype={theirs}, or with EngineConfig.dtype={ours} to have them rounded"
            )


@contextmanager
def _refusing() -> Iterator[None]:
    """What would have stopped a start now only refuses the change."""
    try:
        yield
    except StartupError as error:
        raise InvalidRequest(f"{str(error).rstrip('.')}.") from None
