"""From a hub name or a path to a folder or a file on this machine."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache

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
_MODULE_LIST = "modules.json"  # sentence-transformers', as are the next.
_MODULE_FILES = (
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]*_*/config.json",
    *(f"[0-9]*_Dense*/{name}" for name in WEIGHT_NAMES),
)
# What is published beside a model as GGUF: its image encoder, its draft models, its importance matrix.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash|dspark)-")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def has_tokenizer(folder: Path) -> bool:
    return any(file.is_file() for pattern in _VOCABULARIES for file in folder.glob(pattern))


def small_files(folder: Path, *, with_code: bool) -> list[Path]:
    """What a model is read from, beside its weights."""
    return sorted({file for pattern in _small_patterns(with_code) for file in folder.glob(pattern) if file.is_file()})


def split_parts(file: Path) -> list[Path]:
    """All the files of a GGUF model, in order. They need not exist."""
    split = _SPLIT.fullmatch(file.name)
    if not split or not int(split[2]):
        return [file]
    return [file.with_name(f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf") for part in range(int(split[2]))]


def find_model(model: str, revision: str | None, *, with_code: bool) -> Path:
    """A GGUF file, or a folder that may still need `fetch_weights`. A cached model takes no call to the hub."""
    if path := _local(model):
        return path
    with explained(f"Cannot get the model {model!r}"):
        repository, colon, tag = model.partition(":")
        if colon:
            return _find_gguf(repository, tag, revision)
        if (folder := _cached(model, revision)) and _is_complete(folder, with_code):
            return folder
        return _download(model, revision, [*_small_patterns(with_code), _MODULE_LIST, *_MODULE_FILES])


def fetch_weights(model: str, folder: Path) -> None:
    """They come last, so that a cache that has them has the rest too."""
    if _local(model) or _has_weights(folder):
        return
    with explained(f"Cannot get the model {model!r}"):
        for name in WEIGHT_NAMES:
            wanted = [file.relative_to(folder).as_posix() for file in weight_files(folder, (name,))]
            _download(model, folder.name, wanted or [name])
            if weight_files(folder, (name,)):
                return


def fetch_modules(model: str, folder: Path) -> None:
    """Adds sentence-transformers' files to a cached model: transformers leaves them out. It asks the hub only once."""
    commit = folder.name
    if _local(model):
        return
    if try_to_load_from_cache(model, _MODULE_LIST, revision=commit) is None:
        with suppress(errors.EntryNotFoundError, OSError):  # Without the list, the plan warns.
            hf_hub_download(model, _MODULE_LIST, revision=commit)  # Unlike a snapshot, it notes that a file is absent.
    if (folder / _MODULE_LIST).is_file() and not any(any(folder.glob(pattern)) for pattern in _MODULE_FILES):
        _download(model, commit, list(_MODULE_FILES))


def find_tokenizer(name: str, *, with_code: bool) -> Path:
    """A folder that has one. `name` may also be of the tokenizer.json in it."""
    folder = _local(name)
    if folder is None:
        with explained(f"Cannot get the tokenizer {name!r}"):
            folder = _cached(name, None)
            if folder is None or not has_tokenizer(folder):
                folder = _download(name, None, _small_patterns(with_code))
    folder = folder.parent if folder.name == "tokenizer.json" else folder
    if not has_tokenizer(folder):
        raise StartupError(f"{name} has no tokenizer.")
    return folder


def find_adapter(name: str, files: tuple[str, ...]) -> Path:
    """A folder. As for a model, a cached one is used with no call to the hub."""
    if folder := _local(name):
        return folder
    with explained(f"Cannot get the adapter {name!r}"):
        folder = _cached(name, None)
        return folder if folder and all((folder / it).is_file() for it in files) else _download(name, None, list(files))


def _local(name: str) -> Path | None:
    """None for what can only be a hub name."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    repository = name.partition(":")[0]
    if name.startswith((".", "~", "/")) or len(Path(repository).parts) > 2 or repository.endswith(".gguf"):
        raise StartupError(f"There is no folder or file {name}. Give one, or a hub name such as openai-community/gpt2.")
    return None


def _cached(repository: str, revision: str | None) -> Path | None:
    with suppress(errors.LocalEntryNotFoundError):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
    return None


def _find_gguf(repository: str, tag: str, revision: str | None) -> Path:
    if folder := _cached(repository, revision):
        cached = _tagged((file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")), tag)
        if cached and all(part.is_file() for part in split_parts(folder / cached)):
            return folder / cached
    with _hub_errors(repository, revision):
        files = [name for name in HfApi().list_repo_files(repository, revision=revision) if name.endswith(".gguf")]
    if not (name := _tagged(files, tag)):
        raise StartupError(f"{repository} has no GGUF file tagged {tag!r}. It has {', '.join(files) or 'none at all'}.")
    return _download(repository, revision, [escape(part.as_posix()) for part in split_parts(Path(name))]) / name


def _tagged(files: Iterable[str], tag: str) -> str | None:
    """As in llama.cpp, a tag is a whole word of a name, in any case. The shortest name is that of the plainest file."""
    word = re.compile(rf"(^|[-./_]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    found = [name for name in files if tag and word.search(name) and not _NOT_A_MODEL.search(Path(name).name)]
    return min(sorted(found), key=len, default=None)


def _small_patterns(with_code: bool) -> list[str]:
    return [*_SMALL_FILES, *(["*.py"] if with_code else [])]


def _is_complete(folder: Path, with_code: bool) -> bool:
    has_code = not with_code or any(folder.glob("*.py"))
    return (folder / "config.json").is_file() and _has_weights(folder) and has_tokenizer(folder) and has_code


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.is_file() for file in files)


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    with _hub_errors(model, revision):
        # `original/` holds the same model again, in its maker's own format.
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns="original/*"))


@contextmanager
def _hub_errors(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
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
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        if constants.HF_HUB_OFFLINE:
            raise StartupError(f"{model} is not in the cache, and HF_HUB_OFFLINE forbids downloading it.") from error
        raise StartupError(
            f"{model} is not in the cache, and the hub did not give it. Check the name and the network: "
            f"{one_line(error.__cause__ or error)}"
        ) from error
