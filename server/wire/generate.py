"""The body of /inference/v1/generate. Its sampling fields may stand in the body, or in `sampling_params` as in vLLM."""

from typing import ClassVar

from pydantic import ConfigDict
from pydantic.config import JsonDict

from trueodds.server.wire.base import TokenIds
from trueodds.server.wire.sampling import ChoiceFields
from trueodds.server.wire.structured import AnswerFields

_EXAMPLE: JsonDict = {
    "token_ids": [10, 11, 12],
    "sampling_params": {"max_tokens": 4, "top_p": 0.9, "logprobs": 0},
    "return_sampling_mask": True,
}


class GenerateRequest(ChoiceFields, AnswerFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    unsupported: ClassVar = ChoiceFields.unsupported | {"features": ({},)}
    ignored = ChoiceFields.ignored | {"detokenize", "output_kind", "skip_clone", "spaces_between_special_tokens"}

    token_ids: TokenIds
    """The prompt."""
    request_id: str | None = None
    """Comes back in the reply."""
    return_sampling_mask: bool | None = None
    """Add the ids that each draw could have given. `--return-sampling-mask` does so under top_k, top_p or min_p."""
