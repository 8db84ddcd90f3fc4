"""What a checkpoint is for: to generate, to embed or to classify."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.configuration_utils import PreTrainedConfig

from trueodds.engine.checkpoint.modules import Modules
from trueodds.engine.checkpoint.pooling import Mode, Pooling
from trueodds.engine.config import Task
from trueodds.engine.errors import StartupError

_CLASSIFIER = "ForSequenceClassification"
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_OTHER_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice", "RewardModel", "MaskedLM")
_GGUF_MODES: dict[object, Mode] = {1: "mean", 2: "cls", 3: "lasttoken"}  # By llama.cpp's `pooling_type`.


def may_pool(config: PreTrainedConfig, asked: Task) -> bool:
    """Whether it is worth asking the hub for sentence-transformers' files, which a language model's start must not."""
    return asked != "generate" and (asked != "auto" or not _is(config, _GENERATORS))


def read_pooling(folder: Path, config: PreTrainedConfig, asked: Task) -> Pooling | None:
    """None if it is to generate. Raises StartupError if the checkpoint cannot do what is `asked`."""
    modules = Modules(folder, []) if asked == "generate" else Modules.read(folder)
    task = _choose_task(modules, config, asked)
    if task == "generate":
        return None
    return _embedding(modules, config) if task == "embed" else _classifier(modules, config)


def _choose_task(modules: Modules, config: PreTrainedConfig, asked: Task) -> Task:
    folder, own = modules.folder, _own_task(config)
    task = asked if asked != "auto" else "embed" if modules.embed else own
    name = (config.architectures or [config.model_type])[0]
    if task == "generate":
        # transformers would put a language model's head on either kind, and its logits would mean nothing.
        if config.is_encoder_decoder:
            raise StartupError(f"Cannot serve {folder}: {config.model_type} is an encoder-decoder, not a causal model.")
        if own != "generate" or _is(config, _OTHER_HEADS):
            advice = f"Its task is {own}." if own != "generate" else "EngineConfig.task=embed leaves out its head."
            raise StartupError(f"Cannot serve {folder}: {name} does not predict the next token. {advice}")
    if task == "classify" and own != "classify" and not modules.score_answers:
        raise StartupError(f"EngineConfig.task=classify needs a checkpoint {_CLASSIFIER}, and {folder} has {name}.")
    return task


def _embedding(modules: Modules, config: PreTrainedConfig) -> Pooling:
    if modules.entries and not (modules.score_answers or modules.kinds == ["Transformer"]):
        return modules.embedding()
    return Pooling(["mean" if _is_encoder(config) or config.is_encoder_decoder else "lasttoken"], guessed=True)


def _classifier(modules: Modules, config: PreTrainedConfig) -> Pooling:
    stated = Pooling(["cls" if _is_encoder(config) else "lasttoken"])
    if modules.score_answers and not _is(config, _CLASSIFIER):
        return modules.classifier(replace(stated, labels=["LABEL_0"], probabilities="sigmoid"), None)
    labels = config.id2label or {}
    if sorted(labels) != list(range(len(labels))) or not labels:
        raise StartupError(f"id2label in {modules.folder / 'config.json'} must number its labels from 0.")
    several = config.problem_type == "multi_label_classification" or len(labels) == 1
    stated = replace(
        stated,
        padding_id=getattr(config.get_text_config(), "pad_token_id", None),
        labels=[str(label) for _, label in sorted(labels.items())],
        probabilities=None if config.problem_type == "regression" else "sigmoid" if several else "softmax",
    )
    return modules.classifier(stated, _score_activation(config))


def gguf_pooling(file: Path, metadata: dict[str, Any], asked: Task) -> Pooling | None:
    """None if it is to generate. llama.cpp normalises every embedding."""
    mode = _GGUF_MODES.get(metadata.get(f"{metadata.get('general.architecture')}.pooling_type"))
    if asked == "classify":
        raise StartupError(f"EngineConfig.task=classify needs a folder, and {file} is a GGUF file.")
    if asked == "generate" or (asked == "auto" and mode is None):
        return None
    return Pooling([mode or "lasttoken"], guessed=mode is None, normalize=mode is not None)


def _own_task(config: PreTrainedConfig) -> Task:
    if _is(config, _CLASSIFIER):
        return "classify"
    has_no_other_use = _is(config, "MaskedLM") or not _is(config, _OTHER_HEADS)
    return "embed" if has_no_other_use and _is_encoder(config) else "generate"


def _is_encoder(config: PreTrainedConfig) -> bool:
    if _is(config, _GENERATORS) or config.is_encoder_decoder or getattr(config, "is_decoder", False):
        return False
    # Imported here, so that a language model's start does not pay for it.
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    bidirectional = (
        not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) is True
    )
    return bidirectional or _is(config, "MaskedLM") or config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _is(config: PreTrainedConfig, endings: str | tuple[str, ...]) -> bool:
    return any(name.endswith(endings) for name in config.architectures or ())


def _score_activation(config: PreTrainedConfig) -> object:
    """From where sentence-transformers' older releases kept it."""
    stated = getattr(config, "sentence_transformers", None)
    if isinstance(stated, dict) and stated.get("activation_fn"):
        return stated["activation_fn"]
    return getattr(config, "sbert_ce_default_activation_function", None)
