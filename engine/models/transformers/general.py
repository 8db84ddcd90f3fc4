"""The general path: transformers' model on a packed batch, with our paged attention in place of its own."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.models.protocol import CacheShape, Capacity, NoPool, Pools, Sparsity
from trueodds.engine.models.transformers.network import Network
from trueodds.engine.models.transformers.probe import Probe
from trueodds.ops.batch import Batch, Span
from trueodds.ops.protocol import Attention, Kernels, Pool, Weight

_IMPLEMENTATION = "trueodds"
_POSITION_OPTIONS = ("position_ids", "cache_position")


@dataclass(frozen=True)
class _Mask:
    """Stands in for the mask tensor. A layer that computes with it fails, and is served unbatched."""

    sees: Callable[..., Tensor]  # (batch, head, query position, key position) to bool

    def __getitem__(self, index: tuple[object, ...]) -> "_Mask":
        """Gemma 4 cuts its masks to the tokens whose logits are kept, which here are all."""
        if any(part not in (..., slice(None), slice(0, None)) for part in index):
            raise Unsupported("it cuts its attention mask")
        return self


@dataclass(frozen=True)
class _Call:
    """What a layer hands its attention."""

    query: Tensor  # [1, heads, T, width]
    key: Tensor  # [1, kv_heads, T, width]
    value: Tensor  # [1, kv_heads, T, its own width]
    mask: object
    options: dict[str, Any]


# Not every model passes keyword arguments down to its attention.
_attend: ContextVar[Callable[[_Call], Tensor]] = ContextVar("attend")


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(_Call(query, key, value, attention_mask, options)), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, lambda mask_function, **_: _Mask(mask_function))


class GeneralModel(Generic[Weight, Pool]):
    kernels_only, paged, sparsity = False, True, Sparsity()

    def __init__(
        self, network: Network, kernels: Kernels[Weight, Pool], probe: Probe, max_model_len: int, reason: str
    ) -> None:
        """Checks the model at every position that may be served. Raises Unsupported, or the model's own error."""
        self._network, self._kernels, self.logits = network, kernels, network.logits
        self.description, self.vocab_size, self.hidden_size = (
            f"general: {reason}",
            network.vocab_size,
            network.hidden_size,
        )
        config = network.model.config.get_text_config(decoder=True)
        if getattr(network.model, "_is_stateful", False):
            raise Unsupported("it has recurrent layers")
        network.model.set_attn_implementation(_IMPLEMENTATION)
        self._layers = self._find_layers(probe.batch(Span(0, 0, probe.length)), max_model_len)
        if len(self._layers) < max(1, getattr(config, "num_hidden_layers", 0)):
            raise Unsupported("some of its layers bypass transformers' attention interface")
        # The probe is too short to show this: Llama 4 counts positions from its cache, or from the batch's start.
        if getattr(config, "attn_temperature_tuning", False):
            raise Unsupported("it scales attention by a position that it takes from its own cache")

        self._pool = kernels.allocate_kv(self._layers, probe.blocks)
        probe.check(self.forward, "packed batches do not give the logits of its eager forward")
        near = Span(0, 0, probe.length)
        batch = probe.batch(near, Span(1, 0, 1))
        positions = batch.tokens.positions.clone()
        positions[-1] = max_model_len - 1
        probe.compare(self._run(batch, positions)[:-1], [near], "its rope follows the longest position in a batch")
        width = sum(layer.kv_heads * layer.head_dim for layer in self._layers)
        self.cache_shape = CacheShape(2 * width * kernels.kv_dtype.itemsize)

    def allocate(self, capacity: Capacity, max_tokens: int, block_table: Tensor, page_table: Tensor) -> Pools:
        self._pool = self._kernels.allocate_kv(self._layers, capacity.blocks)
        return Pools(self._pool, NoPool())

    def forward(self, batch: Batch) -> Tensor:
        return self._run(batch, batch.tokens.positions)[batch.output_index]

    def forget(self, row: int) -> None:
        """All of a sequence's state is in the pool."""

    def _find_layers(self, batch: Batch, max_model_len: int) -> list[Attention]:
        """One for each call of attention, in order: a layer may make several, and need not know its own index."""
        layers: list[Attention] = []

        def record(call: _Call) -> Tensor:
            layers.append(_describe(call, max_model_len))
            _, heads, tokens, _ = call.query.shape
            return call.query.new_zeros(1, tokens, heads, call.value.shape[-1])

        self._call_network(batch.token_ids, batch.tokens.positions, record)
        return layers

    def _run(self, batch: Batch, positions: Tensor) -> Tensor:
        kernels, layers = self._kernels, enumerate(self._layers)

        def attend(call: _Call) -> Tensor:
            index, layer = next(layers)
            # Values may be narrower than keys, as in latent attention. Zeros change no score.
            parts = [
                functional.pad(part[0].transpose(0, 1), (0, layer.head_dim - part.shape[-1]))
                for part in (call.query, call.key, call.value)
            ]
            qkv = torch.cat(parts, 1).flatten(1).to(kernels.dtype).contiguous()
            queries = kernels.store_kv(qkv, layer, self._pool, index, batch.tokens)
            attended = kernels.attend(queries, layer, self._pool, index, batch.tokens)
            heads = attended.view(1, -1, layer.heads, layer.head_dim)[..., : call.value.shape[-1]]
            return heads.to(call.query.dtype).contiguous()

        return self._call_network(batch.token_ids, positions, attend)

    def _call_network(self, ids: Tensor, positions: Tensor, attend: Callable[[_Call], Tensor]) -> Tensor:
        positions = positions.long()[None]
        token = _attend.set(attend)
        try:
            # With a padding mask, transformers leaves the mask's rule alone where it would fit it to the packing.
            inputs = {"position_ids": positions, "attention_mask": torch.ones_like(positions), "use_cache": False}
            return self._network.hidden(ids, **inputs)[0]
        finally:
            _attend.reset(token)


def _describe(call: _Call, max_model_len: int) -> Attention:
    for name, option in call.options.items():
        if isinstance(option, Tensor) and name not in _POSITION_OPTIONS:
            raise Unsupported(f"its attention takes a further input, {name}")
    if not isinstance(call.mask, _Mask):
        raise Unsupported("it builds its own attention mask")
    width = call.query.shape[-1]
    return Attention(
        heads=call.query.shape[1],
        kv_heads=call.key.shape[1],
        head_dim=max(width, call.value.shape[-1]),
        scale=float(call.options.get("scaling") or width**-0.5),
        window=_window(call.mask, max_model_len, call.query.device),
        soft_cap=call.options.get("softcap"),
    )


def _window(mask: _Mask, length: int, device: torch.device) -> int | None:
    """The mask's sliding window, if any. It is tried at the end of the context, where wide ones first show."""
    keys = torch.arange(length, device=device)
    queries = keys[[0, length // 2, max(0, length - 2), length - 1], None]
    seen = mask.sees(keys[0], keys[0], queries, keys)
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    return window if window < length else None
