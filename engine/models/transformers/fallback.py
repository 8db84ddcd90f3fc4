"""Serves through transformers what the tuned decoder cannot."""

import torch

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported, one_line
from trueodds.engine.checkpoint.settings import rope_switch
from trueodds.engine.host import free_memory
from trueodds.engine.models.protocol import Model
from trueodds.engine.models.transformers.general import GeneralModel
from trueodds.engine.models.transformers.loading import quiet_transformers
from trueodds.engine.models.transformers.network import Network
from trueodds.engine.models.transformers.probe import Probe
from trueodds.engine.models.transformers.unbatched import UnbatchedModel
from trueodds.engine.models.transformers.whole import WholeModel
from trueodds.ops.protocol import Kernels, Pool, Weight


@torch.no_grad()
def load_through_transformers(
    checkpoint: Checkpoint,
    kernels: Kernels[Weight, Pool],
    weight_dtype: torch.dtype,
    max_model_len: int,
    reason: str,
    cpu_memory: int | None,
) -> Model:
    """A language model takes the general path if it passes the checks. `reason` says why it is not tuned."""
    needed = checkpoint.weights.parameter_count * kernels.dtype.itemsize
    if kernels.device.type == "cpu" and needed > (free := free_memory(cpu_memory)):
        raise Unsupported(
            f"{reason}, so its weights are loaded in fp32 and need {needed / 2**30:.1f} GiB of memory; "
            f"{free / 2**30:.1f} GiB is free"
        )
    switch = rope_switch(checkpoint.text_config) or max_model_len
    with quiet_transformers():
        if not checkpoint.predicts_tokens:
            return WholeModel(checkpoint, kernels, weight_dtype, reason)
        network = Network(checkpoint, kernels, weight_dtype)
        probe = Probe(network, min(max_model_len, switch))
        if switch < max_model_len:
            return UnbatchedModel(network, probe, switch, reason)
        try:
            return GeneralModel(network, kernels, probe, max_model_len, reason)
        except Unsupported as error:
            reason = str(error)
        except Exception as error:  # A model's own code, given inputs that it was not written for.
            reason = f"it fails on a packed batch ({one_line(error)})"
        return UnbatchedModel(network, probe, None, reason)
