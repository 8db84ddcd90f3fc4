"""The settings in a command line's words, or in a config file. Nothing is known here of what they mean."""

import json
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import TypeAdapter

from trueodds.engine import StartupError
from trueodds.server.arguments.vllm import FLAGS, SHORT

MODEL, CONFIG = "--model", "--config"
_KEYS = ("--api-key", "--admin-key")


class Takes(Enum):
    NOTHING = auto()
    ONE = auto()
    SEVERAL = auto()


class Setting(NamedTuple):
    flag: str  # Empty for a word that belongs to no flag.
    values: list[str]
    file: str = ""  # Where it stands, unless on the command line.

    def __str__(self) -> str:
        """Without its values, which may be keys."""
        return f"{self.flag.lstrip('-')} in {self.file}" if self.file else self.flag


def in_words(words: Sequence[str], takes: Mapping[str, Takes]) -> list[Setting]:
    """A flag takes several values only once the model is named: in `--api-key KEY MODEL`, the last word is no key."""
    named = any(_flag_in(word) in (MODEL, CONFIG) for word in words)
    settings: list[Setting] = []
    waiting = list(reversed(words))
    while waiting and (word := waiting.pop()) != "--":
        # An error would quote an unknown flag, and one more key may begin with a dash.
        like_a_key = settings and settings[-1].flag in _KEYS and word[:2] != "--" and _flag_in(word) not in takes
        if like_a_key or not _is_flag(word):
            settings.append(Setting("", [word]))
            named = True
            continue
        if word[:2] in ("-O", *takes) and word[2:3] not in ("", "="):  # As in -O3.
            word = f"{word[:2]}={word[2:]}"
        flag, values = _flag_in(word), word.split("=", 1)[1:]
        wants = not values and takes.get(flag, Takes.NOTHING) is not Takes.NOTHING
        if wants and waiting and _flag_in(waiting[-1]) not in takes:  # After an unset $VARIABLE comes the next flag.
            values.append(waiting.pop())
            while named and takes[flag] is Takes.SEVERAL and waiting and not _is_flag(waiting[-1]):
                values.append(waiting.pop())
        settings.append(Setting(flag, values))
    return settings + [Setting("", [word]) for word in reversed(waiting)]


def in_file(path: str, takes: Mapping[str, Takes]) -> list[Setting]:
    try:
        with Path(path).expanduser().open("rb") as file:
            mapping = _as_text(yaml.compose(file, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:  # Its own words may quote a key.
        raise StartupError(f"{CONFIG} is not valid YAML {str(error.problem_mark).strip()}.") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise StartupError(f"Cannot read {CONFIG} as YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(mapping, dict):
        raise StartupError(f"{CONFIG} {path} must hold lines such as 'max-model-len: 4096'.")
    for key, value in mapping.items():
        if _flag_of(key) in _KEYS and not value:
            raise StartupError(f"{key} in {path} is empty. Give it a key, or drop it to serve without one.")
    return list(in_mapping(mapping, takes, path))


def in_mapping(mapping: Mapping[str, Any], takes: Mapping[str, Takes], file: str) -> Iterator[Setting]:
    for key, value in mapping.items():
        flag = _flag_of(key)
        if value is None or value == []:
            continue
        if flag not in takes:
            yield Setting(flag, [], file)
        elif takes[flag] is Takes.NOTHING:
            if _is_true(value, key):
                yield Setting(flag, [], file)
            elif (opposite := f"--no-{flag[2:]}") in takes:
                yield Setting(opposite, [], file)
        else:
            several = isinstance(value, list) and (takes[flag] is Takes.SEVERAL)
            yield Setting(flag, [_text(item, key) for item in (value if several else [value])], file)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _flag_in(word: str) -> str:
    """vLLM takes underscores for dashes, and `--a.b=1` for a member of the JSON that is `--a`."""
    whole = word.partition("=")[0].replace("_", "-")
    flag = whole.partition(".")[0]
    return SHORT.get(flag, flag if flag in FLAGS else whole)


def _flag_of(key: str) -> str:
    return _flag_in(f"--{key.lstrip('-')}")


def _as_text(node: yaml.Node | None) -> object:
    """Every value but null stays text, as on a command line: YAML's types would make 1.1 of the revision 1.10."""
    match node:
        case yaml.MappingNode():
            return {str(key.value): _as_text(value) for key, value in node.value}
        case yaml.SequenceNode():
            return list(map(_as_text, node.value))
    return None if node is None or node.tag.endswith(":null") else node.value


def _is_true(value: object, key: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise StartupError(f"{key} must be true or false.") from None


def _text(value: object, key: str) -> str:
    if isinstance(value, dict):
        return json.dumps(value)
    if type(value) not in (str, int, float):
        raise StartupError(f"{key} must be a string or a number; put it in quotes.")
    return str(value)
