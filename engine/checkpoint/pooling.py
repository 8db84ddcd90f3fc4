"""How a checkpoint that does not generate turns a text into one result: an embedding, or a classifier's logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueodds.ops.protocol import Activation

# Under sentence-transformers' names, and in the order in which its older files join several.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
Vector = NDArray[np.float32]


class Dense(NamedTuple):
    """A linear layer after the pooling, with its weights in a folder of its own."""

    folder: Path
    inputs: int
    outputs: int
    biased: bool
    activation: Activation | None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors, by name."""
        bias = {"linear.bias": (self.outputs,)} if self.biased else {}
        return {"linear.weight": (self.outputs, self.inputs), **bias}


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[Mode]  # Their results are joined.
    files: Sequence[Path] = ()  # sentence-transformers', if it has any.
    guessed: bool = False  # The checkpoint does not say how to embed.
    unused: Sequence[str] = ()  # Settings in those files that are not obeyed.

    # What the model reads.
    max_length: int | None = None  # In tokens, as it was trained.
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # By name: what may go before a text.
    default_prompt: str = ""
    template_kwargs: Mapping[str, Any] | None = None  # If a text goes through the chat template.

    # An embedding.
    with_prompt: bool = True  # Whether the prompt's tokens are pooled too.
    dense: Sequence[Dense] = ()
    dimensions: int | None = None  # It is cut to so many, unless a request says otherwise.
    normalize: bool = False
    similarity: Similarity = "cosine"

    # A classifier.
    padding_id: int | None = None  # A decoder's head reads the last token that is not this one.
    answers: Sequence[int] = ()  # In place of a head: the logit of this next token, less that of the second.
    labels: Sequence[str] = ()
    probabilities: Literal["softmax", "sigmoid"] | None = None  # None is for a regression.
    sigmoid_score: bool = True  # Otherwise a pair's score is its logit.

    def describe(self, width: int) -> list[tuple[str, str]]:
        """The plan's lines about it, for results of that `width`."""
        layers = f", {len(self.dense)} dense" * bool(self.dense)
        steps = f"{' and '.join(self.modes)} pooling{layers}, {'' if self.normalize else 'not '}normalised"
        task = f"embed: {min(width, self.dimensions or width):,} dimensions, {steps}"
        lines = [("Task", f"classify: {width:,} label{'s' * (width > 1)}" if self.labels else task)]
        if self.prompts_in_use:
            lines.append(("Prompts", ", ".join(self.prompts_in_use)))
        if self.guessed:
            lines.append(("Warning", "the checkpoint does not say how to pool, or was not trained to embed"))
        if self.unused:
            lines.append(("Warning", f"these sentence-transformers settings are not used: {', '.join(self.unused)}"))
        return lines

    @property
    def prompts_in_use(self) -> list[str]:
        return [name for name, text in self.prompts.items() if text]

    def positions(self, tokens: Sequence[int], first: int) -> range:
        """Those whose hidden states are needed, if the tokens before `first` are left out."""
        if list(self.modes) == ["lasttoken"]:
            last = next((at for at in reversed(range(len(tokens))) if tokens[at] != self.padding_id), 0)
            return range(last, last + 1)
        return range(first, first + 1 if list(self.modes) == ["cls"] else len(tokens))

    def finish(self, vector: Vector, dimensions: int | None = None, normalize: bool | None = None) -> Vector:
        """Cuts the model's result, and then gives it length 1, each as asked or else as the checkpoint says."""
        vector = vector[: dimensions or self.dimensions]
        return unit(vector) if (self.normalize if normalize is None else normalize) else vector


def dot(left: Vector, right: Vector) -> float:
    """numpy's own goes through BLAS, whose order of addition differs between processors."""
    return float(np.multiply(left, right, dtype=np.float64).sum())


def unit(vector: Vector) -> Vector:
    """Zeros stay zeros."""
    return np.divide(vector, math.sqrt(dot(vector, vector)) or 1.0, dtype=np.float64).astype(np.float32)
