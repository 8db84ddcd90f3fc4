"""The routes that load adapters and weights."""

from trueodds.server.encoding import Json
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.admin import LoadAdapterRequest, UnloadAdapterRequest, UpdateWeightsRequest


async def load_adapter(body: LoadAdapterRequest, caller: Caller, pipeline: Pipeline) -> Json:
    version = await pipeline.catalog.load(body.lora_name, body.lora_path, replace=body.load_inplace)
    return {"status": "loaded", "lora_name": body.lora_name, "weight_version": version.number}


async def replace_adapter(body: LoadAdapterRequest, caller: Caller, pipeline: Pipeline) -> Json:
    """prime-rl's, which replaces unless it is told not to."""
    body.load_inplace |= "load_inplace" not in body.model_fields_set
    return await load_adapter(body, caller, pipeline)


async def unload_adapter(body: UnloadAdapterRequest, caller: Caller, pipeline: Pipeline) -> Json:
    await pipeline.catalog.unload(body.lora_name)
    return {"status": "unloaded", "lora_name": body.lora_name}


async def update_weights(body: UpdateWeightsRequest, caller: Caller, pipeline: Pipeline) -> Json:
    version = await pipeline.catalog.update(body.weight_dir)
    return {"status": "updated", "weight_version": version.number}
