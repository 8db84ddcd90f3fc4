"""Builds what lies before a model's layers and after them: its embeddings and its head."""

from dataclasses import replace

import torch

from trueodds.engine.models.tuned.packing.parts import Parts
from trueodds.ops.protocol import Activation, Pool, Weight

# What a checkpoint may keep from other uses of its layers.
_OTHER_HEADS, _CLASSIFIERS = ("lm_head.", "cls.", "pooler.", "qa_outputs."), ("classifier.", "score.")


def embedding_and_head(parts: Parts[Weight, Pool]) -> tuple[Weight, Weight]:
    architecture, tensors = parts.architecture, parts.tensors
    shape, roles = (architecture.vocab_size, architecture.hidden_size), [architecture.family.names.embedding, "lm_head"]
    names = list(roles)
    if architecture.tied:
        # Either may be left out. Two that differ are both used, as transformers does.
        names = [name for name in names if f"{name}.weight" in tensors] or names
        if len(names) == 2 and torch.equal(*(tensors.read(f"{name}.weight", *shape) for name in names)):
            names.pop()
    tables = [parts.table(role, parts.rows(f"{name}.weight", *shape)) for role, name in zip(roles, names, strict=False)]
    return tables[0], tables[-1]


def embedding_and_classifier(parts: Parts[Weight, Pool], labels: int) -> tuple[Weight, Weight]:
    """Without `labels` there is no head, and the embedding stands in for one."""
    architecture, names = parts.architecture, parts.architecture.family.names
    unused = _OTHER_HEADS + (() if labels else _CLASSIFIERS)
    parts.tensors.skip(*(name for name in parts.tensors.used if name.startswith(unused)))
    embedding = pack_table(parts, names.embedding, architecture.vocab_size)
    return embedding, head_layer(parts, names.classifier, labels, None) if labels else embedding


def head_layer(parts: Parts[Weight, Pool], name: str, outputs: int, activation: Activation | None) -> Weight:
    """Never quantized: it is small, and its errors go straight into the result."""
    rows = parts.rows(f"{name}.weight", outputs, parts.architecture.hidden_size)
    bias = parts.read(f"{name}.bias", outputs).float() if "head" in parts.architecture.biased else None
    return parts.weight(name, replace(parts.stack([rows], bias), activation=activation, quantization=None))


def pack_table(parts: Parts[Weight, Pool], name: str, rows: int) -> Weight:
    return parts.table(name, parts.rows(f"{name}.weight", rows, parts.architecture.hidden_size))
