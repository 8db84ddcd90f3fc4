"""sentence-transformers' files: modules.json, which lists what a text goes through, and the settings of each part."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from trueodds.engine.checkpoint.pooling import Dense, Mode, Pooling, Similarity
from trueodds.engine.checkpoint.settings import read_json, read_object
from trueodds.engine.checkpoint.weights import Weights, weight_files
from trueodds.engine.errors import StartupError
from trueodds.ops.protocol import Activation

_PACKAGE = "sentence_transformers."
_EMBEDDING = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
_CLASSIFIER = re.compile(r"(Transformer( LogitScore)?)?")
_OLD_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_INERT = ("transformer_task", "module_output_name", "unpad_inputs")
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "GELU": "gelu",
    "SiLU": "silu",
}


class _Settings:
    """One JSON file. It need not exist."""

    def __init__(self, file: Path, fields: dict[str, Any] | None = None) -> None:
        self.file, self.unread = file, read_object(file) if fields is None else dict(fields)

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        if (value := self.unread.pop(name, None)) is None:
            return default
        if type(value) is not kind:
            raise StartupError(f"{name} in {self.file} must be a {kind.__name__}, not {value!r}.")
        return value

    def count(self, name: str) -> Any:
        if (value := self.take(name, int)) is not None and value < 1:
            raise StartupError(f"{name} in {self.file} must be at least 1, not {value}.")
        return value

    def section(self, name: str) -> "_Settings":
        return _Settings(self.file, self.take(name, dict, {}))

    def among(self, name: str, value: Any, choices: tuple[Any, ...]) -> Any:
        if value not in choices:
            served = ", ".join(map(repr, choices))
            raise StartupError(f"{name} in {self.file} is {value!r}. These are served: {served}.")
        return value

    def choice(self, name: str, *choices: object) -> Any:
        """The first is the default."""
        return self.among(name, self.take(name, type(choices[0]), choices[0]), choices)


class _Entry(NamedTuple):
    kind: str  # A class's own name if it is sentence-transformers', and else its whole path.
    folder: Path


@dataclass(frozen=True)
class Modules:
    folder: Path
    entries: list[_Entry]

    @classmethod
    def read(cls, folder: Path) -> "Modules":
        file, entries = folder / "modules.json", []
        listed = read_json(file) if file.is_file() else []
        for entry in listed if isinstance(listed, list) else [None]:
            match entry:
                case {"type": str(kind), "path": str(path)} if ".." not in path and not Path(path).is_absolute():
                    entries.append(
                        _Entry(kind.rpartition(".")[2] if kind.startswith(_PACKAGE) else kind, folder / path)
                    )
                case _:
                    raise StartupError(f"{file} must list objects, each with a type and a path inside its folder.")
        return cls(folder, [entry for entry in entries if entry.kind != "Dropout"])

    @property
    def kinds(self) -> list[str]:
        return [entry.kind for entry in self.entries]

    @property
    def embed(self) -> bool:
        return "Pooling" in self.kinds

    @property
    def score_answers(self) -> bool:
        """Whether it is a language model that reranks by its odds of yes and no."""
        return "LogitScore" in self.kinds

    def embedding(self) -> Pooling:
        self._check(_EMBEDDING, "Transformer, Pooling, any number of Dense, and Normalize")
        pooled, model = self._settings(self.entries[1]), self._model_settings()
        dense = [self._dense(entry) for entry in self.entries if entry.kind == "Dense"]
        pooling = self._with_input(Pooling(_modes(pooled)), model, "last_hidden_state")
        return replace(
            pooling,
            files=[*pooling.files, *(file for layer in dense for file in weight_files(layer.folder))],
            with_prompt=pooled.take("include_prompt", bool, True),
            dense=dense,
            dimensions=model.count("truncate_dim"),
            normalize=self.kinds[-1] == "Normalize",
            similarity=model.choice("similarity_fn_name", *get_args(Similarity)),
        )

    def classifier(self, pooling: Pooling, activation: object) -> Pooling:
        """`pooling`, with what the files add. They overrule the config's `activation`."""
        self._check(_CLASSIFIER, "Transformer, and LogitScore")
        model = self._model_settings()
        if self.score_answers:
            answers = self._settings(self.entries[1])
            yes, no = answers.take("true_token_id", int, -1), answers.take("false_token_id", int)
            pooling = replace(pooling, answers=[yes] if no is None else [yes, no])
        name = str(model.take("activation_fn", str, activation) or "Sigmoid").rpartition(".")[2]
        scores_pairs = len(pooling.labels) == 1
        sigmoid = scores_pairs and model.among("activation_fn", name, ("Sigmoid", "Identity")) == "Sigmoid"
        return replace(self._with_input(pooling, model, "logits"), sigmoid_score=sigmoid)

    def _check(self, order: re.Pattern[str], served: str) -> None:
        file = self.folder / "modules.json"
        if not order.fullmatch(" ".join(self.kinds)):
            raise StartupError(f"{file} lists {', '.join(self.kinds)}. These are served, in this order: {served}.")
        if self.entries and self.entries[0].folder != self.folder:
            raise StartupError(f"{file} has its Transformer in another folder. Save the model again to move it.")

    def _model_settings(self) -> _Settings:
        return _Settings(self.folder / "config_sentence_transformers.json")

    def _settings(self, entry: _Entry) -> _Settings:
        if not (file := entry.folder / "config.json").is_file():
            raise StartupError(f"{file} is missing, though modules.json lists its folder. Download the model again.")
        return _Settings(file)

    def _with_input(self, pooling: Pooling, model: _Settings, output: str) -> Pooling:
        """With what the files say of the text that goes in. `output` is what the Transformer must hand on."""
        own = _Settings(
            min(self.folder.glob("sentence_*_config.json"), default=self.folder / "sentence_bert_config.json")
        )
        named = model.section("prompts")
        prompts = {name: named.take(name, str, "") for name in list(named.unread)}
        default = model.among("default_prompt_name", model.take("default_prompt_name", str), (None, *prompts))
        modalities, processing = own.section("modality_config"), own.section("processing_kwargs")
        as_messages = "message" in modalities.unread
        text = modalities.section("message" if as_messages else "text")
        text.choice("method", "forward")
        text.choice("method_output_name", output)
        template_kwargs = processing.take("chat_template", dict, {})
        files = [
            self.folder / "modules.json",
            model.file,
            own.file,
            *(it.folder / "config.json" for it in self.entries),
        ]
        pooling = replace(
            pooling,
            files=[file for file in files if file.is_file()],
            max_length=own.count("max_seq_length"),
            lower_case=own.take("do_lower_case", bool, False),
            prompts=prompts,
            default_prompt=prompts.get(default, ""),
            template_kwargs=template_kwargs if as_messages else None,
        )
        left = own.unread | processing.unread
        return replace(pooling, unused=[name for name, value in left.items() if value and name not in _INERT])

    def _dense(self, entry: _Entry) -> Dense:
        own = self._settings(entry)
        own.choice("use_residual", False)
        own.choice("module_input_name", "sentence_embedding")
        own.choice("module_output_name", "sentence_embedding")
        name = own.take("activation_function", str, "Tanh").rpartition(".")[2]
        activation = _ACTIVATIONS[own.among("activation_function", name, tuple(_ACTIVATIONS))]
        sizes = own.count("in_features"), own.count("out_features")
        dense = Dense(entry.folder, *sizes, own.take("bias", bool, True), activation)
        if (stored := {name: it.shape for name, it in Weights.open(entry.folder).tensors.items()}) != dense.shapes:
            raise StartupError(f"Cannot use {entry.folder}: it has {stored}, and should have {dense.shapes}.")
        return dense


def _modes(settings: _Settings) -> list[Mode]:
    """Older files have a switch for each."""
    known = get_args(Mode)
    if (stated := settings.unread.get("pooling_mode")) is None:
        switches = zip(known, _OLD_MODES, strict=True)
        stated = [mode for mode, name in switches if settings.take(f"pooling_mode_{name}", bool)] or "mean"
    return [
        settings.among("pooling_mode", it, known)
        for it in (stated if isinstance(stated, list) and stated else [stated])
    ]
