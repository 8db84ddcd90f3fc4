"""The unbatched path: transformers' model as it is, with one of its own caches for each sequence."""

import enum
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trueodds.engine.checkpoint.failures import Unsupported, one_line
from trueodds.engine.models.protocol import CacheShape, Capacity, NoPool, Pools, Sparsity
from trueodds.engine.models.transformers.network import Network
from trueodds.engine.models.transformers.probe import Probe
from trueodds.ops.batch import Batch, Span

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class _Feeding(enum.Enum):
    """How a sequence goes on from its first chunk, fastest first. The value is what the plan adds to its reason."""

    CHUNKS = ""
    TOKENS = "; its cache takes one token at a time"
    NO_CACHE = "; it has no usable cache, so each step runs the whole sequence"


@dataclass(frozen=True)
class _History:
    ids: Tensor
    cache: Any = None


class UnbatchedModel:
    kernels_only, paged, sparsity = False, False, Sparsity()

    def __init__(self, network: Network, probe: Probe, rope_switch: int | None, reason: str) -> None:
        """Raises Unsupported if it fails the probe however it is fed. `rope_switch` is None if it is never reached."""
        self._network, self._rope_switch, self.logits = network, rope_switch, network.logits
        self.vocab_size, self.hidden_size = network.vocab_size, network.hidden_size
        # Crossing the switch runs a whole long sequence at once, and eager attention would hold its square.
        network.model.set_attn_implementation("sdpa" if rope_switch and network.model._supports_sdpa else "eager")
        parameters = inspect.signature(network.model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), _CACHE_NAMES[0])
        self._takes_positions = "position_ids" in parameters
        self._rows: dict[int, _History] = {}
        self._choose_feeding(probe)
        self.description = f"unbatched: {reason}{self._feeding.value}"
        # KV grows with the tokens, and recurrent state does not.
        first = self._cache_bytes(probe, 1)
        token_bytes = max(0, self._cache_bytes(probe, probe.length) - first) // max(1, probe.length - 1)
        self.cache_shape = CacheShape(token_bytes, state_bytes=max(0, first - token_bytes))

    def allocate(self, capacity: Capacity, max_tokens: int, block_table: Tensor, page_table: Tensor) -> Pools:
        """Blocks and states only count a sequence's share of memory here."""
        return Pools(NoPool(), NoPool())

    def forward(self, batch: Batch) -> Tensor:
        spans = batch.tokens.host
        chunks = batch.token_ids.split([span.length for span in spans])
        hidden = [self._extend(span.row, chunk) for span, chunk in zip(spans, chunks, strict=True)]
        return torch.cat(hidden)[batch.output_index]

    def forget(self, row: int) -> None:
        self._rows.pop(row, None)

    def _choose_feeding(self, probe: Probe) -> None:
        for feeding in _Feeding:
            self._feeding = feeding
            try:
                probe.check(self.forward, "a token's logits depend on the tokens after it, so it is not causal")
            except Exception as error:  # Caches fail in their own ways when fed what they do not expect.
                failure = one_line(error)
            else:
                return
            finally:
                self._rows.clear()
        raise Unsupported(failure)

    def _cache_bytes(self, probe: Probe, tokens: int) -> int:
        self.forward(probe.batch(Span(0, 0, tokens)))
        return _tensor_bytes(self._rows.pop(0).cache, set())

    def _extend(self, row: int, ids: Tensor) -> Tensor:
        """The hidden states [T, hidden_size] of the next ids [T] of the sequence in `row`."""
        history = self._rows.get(row) or _History(ids[:0])
        start, cache = len(history.ids), history.cache
        # A position's logits are those of the sequence that ends there, so no chunk may straddle LongRoPE's switch,
        # and the first one past it must compute all the earlier positions anew.
        if self._rope_switch and start < self._rope_switch < start + len(ids):
            return torch.cat([self._extend(row, part) for part in ids.tensor_split([self._rope_switch - start])])
        if start == self._rope_switch:
            cache = None
        if cache is not None and self._feeding is _Feeding.TOKENS and len(ids) > 1:
            return torch.cat([self._extend(row, token) for token in ids.split(1)])
        whole = torch.cat([history.ids, ids])
        inputs: dict[str, Any] = {"use_cache": self._feeding is not _Feeding.NO_CACHE}
        if cache is not None:
            inputs[self._cache_name] = cache
            if self._takes_positions:
                inputs["position_ids"] = torch.arange(start, len(whole), device=ids.device)[None]
        hidden, output = self._network.hidden(whole if cache is None else ids, **inputs)
        self._rows[row] = _History(whole, output[self._cache_name] if inputs["use_cache"] else None)
        return hidden[-len(ids) :]


def _tensor_bytes(value: object, seen: set[int]) -> int:
    """Of all the floats that `value` holds in tensors, however deep. Integers are only counters."""
    if id(value) in seen or isinstance(value, type):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes if value.is_floating_point() else 0
    if isinstance(value, list | tuple):
        return sum(_tensor_bytes(item, seen) for item in value)
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return sum(_tensor_bytes(item, seen) for item in members.values())
