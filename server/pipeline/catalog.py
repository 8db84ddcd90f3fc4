"""The names that a request may give as its `model`, and the changes that a trainer makes to what they stand for."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trueodds.engine import Adapter, AsyncEngine, InvalidRequest, Overloaded, StartupError, WeightVersion
from trueodds.server.config import ServerConfig, as_flags
from trueodds.server.errors import ApiError

logger = logging.getLogger(__name__)

MAX_NAME_LENGTH = 256


class Entry(NamedTuple):
    name: str
    adapter: Adapter | None
    created: int


class Catalog:
    """For the event loop alone. A change that raises has changed nothing."""

    def __init__(self, engine: AsyncEngine, config: ServerConfig) -> None:
        """Loads the adapters that the flags name. Raises StartupError."""
        self._engine, self._within, served = engine, config.weights_dir, config.served_model_name
        self.base = Entry(served, None, int(time.time()))
        self._listed_names = dict.fromkeys([served, *config.model_aliases])
        self._base_names = self._listed_names | {served.rstrip("/").rpartition("/")[2]: None}
        self.adapters: dict[str, Entry] = {}
        self._changing = asyncio.Lock()
        for name, path in config.lora_modules:
            try:
                self._check_name(name, replace=False)
                self._enter(name, engine.engine.load_adapter(path))
            except InvalidRequest as refusal:
                raise StartupError(f"--lora-modules {name}: {as_flags(str(refusal))}") from None

    def entries(self) -> list[Entry]:
        return [*(self.base._replace(name=name) for name in self._listed_names), *self.adapters.values()]

    def find(self, name: str | None) -> Entry:
        if name is None or name in self._base_names:
            return self.base
        if name not in self.adapters:
            known = " or ".join(map(repr, [*self._base_names, *self.adapters]))
            message = f"The model {name[:200]!r} does not exist. This server has {known}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.adapters[name]

    async def load(self, name: str, path: str, *, replace: bool) -> WeightVersion:
        async with self._changing:
            self._check_name(name, replace=replace)
            try:
                with _blaming("lora_path"):
                    adapter = await asyncio.to_thread(self._engine.engine.load_adapter, path, within=self._within)
            except Overloaded as full:
                advice = "Resume, so that they can end" if self._engine.paused else "Wait for some to end"
                raise ApiError(503, f"{full} {advice}, or raise --max-loras.", code="overloaded") from None
            self._enter(name, adapter)
        return adapter.version

    async def unload(self, name: str) -> None:
        """Open requests keep it to their ends."""
        async with self._changing:
            if self.adapters.pop(name, None) is None:
                raise ApiError(404, f"No adapter is named {name!r}.", "lora_name", "model_not_found")
        logger.info("Unloaded the adapter %r.", name)

    async def update(self, path: str) -> WeightVersion:
        """It is carried through even if its caller leaves: the engine's thread cannot be stopped halfway."""
        return await asyncio.shield(self._update(path))

    async def _update(self, path: str) -> WeightVersion:
        async with self._changing:
            with _blaming("weight_dir"):
                version = await self._engine.worker.update_weights(path, self._within)
        logger.info("Serving the weights in %r as version %d.", path, version.number)
        return version

    def _check_name(self, name: str, *, replace: bool) -> None:
        refusal, most = None, self._engine.engine.config.max_loras
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            refusal = f"An adapter's name must be 1 to {MAX_NAME_LENGTH} printable characters."
        elif name in self._base_names:
            refusal = f"{name!r} is the base model's name."
        elif name in self.adapters:
            refusal = None if replace else f"{name!r} is loaded already. To replace it, send load_inplace: true."
        elif len(self.adapters) >= most:
            refusal = f"{most} adapters are loaded, which is the limit (--max-loras). Unload one first."
        if refusal:
            raise InvalidRequest(refusal, "lora_name")

    def _enter(self, name: str, adapter: Adapter) -> None:
        self.adapters[name] = Entry(name, adapter, int(time.time()))
        logger.info("Serving the adapter %r as version %d.", name, adapter.version.number)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as refusal:
        raise InvalidRequest(as_flags(str(refusal)), param) from None
