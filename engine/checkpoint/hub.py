"""From a hub name or a path to a folder on this machine."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants, errors, snapshot_download, try_to_load_from_cache

from trueodds.engine.checkpoint.failures import explained, one_line
from trueodds.engine.checkpoint.weights import WEIGHT_NAMES, weight_files
from trueodds.engine.errors import StartupError

_VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.*", "tekken.json")
_SMALL_FILES = (
    *_VOCABULARIES,
    *(f"{name}.index.json" for name in WEIGHT_NAMES),
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)


def has_tokenizer(folder: Path) -> bool:
    return any(file.is_file() for pattern in _VOCABULARIES for file in folder.glob(pattern))


def small_files(folder: Path, *, with_code: bool) -> list[Path]:
    """What a model is read from, beside its weights."""
    return sorted({file for pattern in _small_patterns(with_code) for file in folder.glob(pattern) if file.is_file()})


def find_folder(model: str, revision: str | None, *, with_code: bool, vet: Callable[[Path], object]) -> Path:
    """A cached model is served as it is, with no call to the hub. `vet` is called before weights are fetched."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path
    if path.is_file():
        raise StartupError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    if model.startswith((".", "~")) or path.is_absolute() or len(path.parts) > 2:
        raise StartupError(f"There is no folder {model}. Give a folder, or a hub name such as openai-community/gpt2.")
    with explained(f"Cannot get the model {model!r}"):
        cached = try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(cached, str) and _is_complete(Path(cached).parent, with_code):
            return Path(cached).parent
        folder = _download(model, revision, _small_patterns(with_code))
        vet(folder)
        # The weights come last, so that a cache that has them has the rest too.
        for name in WEIGHT_NAMES:
            wanted = [file.relative_to(folder).as_posix() for file in weight_files(folder, (name,))]
            folder = _download(model, revision, wanted or [name])
            if weight_files(folder, (name,)):
                break
        return folder


def _small_patterns(with_code: bool) -> list[str]:
    return [*_SMALL_FILES, *(["*.py"] if with_code else [])]


def _is_complete(folder: Path, with_code: bool) -> bool:
    files = weight_files(folder)
    has_weights = bool(files) and all(file.is_file() for file in files)
    return has_weights and has_tokenizer(folder) and (not with_code or any(folder.glob("*.py")))


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        # `original/` holds the same model again, in its maker's own format.
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns="original/*"))
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"There is no folder or hub model named {model!r}. Check the spelling; a private model needs HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision!r}.") from error
    except errors.LocalEntryNotFoundError as error:
        if constants.HF_HUB_OFFLINE:
            raise StartupError(f"{model} is not in the cache, and HF_HUB_OFFLINE forbids downloading it.") from error
        raise StartupError(
            f"{model} is not in the cache, and the hub did not give it. Check the name and the network: "
            f"{one_line(error.__cause__ or error)}"
        ) from error
