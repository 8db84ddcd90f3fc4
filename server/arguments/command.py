"""A command that takes vLLM's flags and a config file beside its own. typer sees only its own."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from trueodds.engine import StartupError
from trueodds.server.arguments import vllm
from trueodds.server.arguments.settings import CONFIG, MODEL, Setting, Takes, in_file, in_mapping, in_words
from trueodds.server.errors import did_you_mean

_USAGE_ERROR: Any = typer.BadParameter.__base__  # typer does not export it.
# It quotes none of them, since one may be a key.
_STRAY_WORDS = "There are more words than flags to take them. Put the model first, and quote a value that has spaces."


class Parsed(NamedTuple):
    flags: Any
    notes: list[str]  # How each of vLLM's flags was read. They wait for the flags that set up the log.


class Command(TyperCommand):
    """Its result is `Parsed`. A mapping as the context's `obj` is read as a config file is."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        params = self.get_params(ctx)
        reading = _Reading({flag: it for it in params if isinstance(it, TyperOption) for flag in it.opts})
        reading.add_all(in_words(args, reading.takes), ctx.obj or {})
        if not reading.faults and len(reading.arguments) > sum(isinstance(it, TyperArgument) for it in params):
            reading.faults.append(_STRAY_WORDS)
        if reading.faults and not {"-h", "--help"} & set(args):
            ctx.fail("\n".join(reading.faults))
        left = super().parse_args(ctx, [*reading.words, "--", *reading.arguments])
        ctx.params |= reading.defaults
        if reading.notes and (flags := _unlike_vllm(ctx, reading.own)):
            reading.notes.append(f"Some defaults are not vLLM's. For those, add {flags}")
        ctx.meta["notes"] = reading.notes
        return left

    def invoke(self, ctx: Any) -> Parsed:
        return Parsed(super().invoke(ctx), ctx.meta["notes"])


def parse_mapping(kind: type, mapping: Mapping[str, Any]) -> Parsed:
    """The flags of `kind`, from a mapping and the variables. Raises StartupError."""
    reader = typer.Typer(add_completion=False)
    reader.command(cls=Command)(kind)
    try:
        parsed: Parsed = reader([], obj=mapping, standalone_mode=False, auto_envvar_prefix="TRUEODDS")
    except _USAGE_ERROR as error:
        raise StartupError(error.format_message()) from None
    return parsed


class _Reading:
    """Settings as words for typer. Every fault is kept, so that one try names all that must change."""

    def __init__(self, own: Mapping[str, TyperOption]) -> None:
        self.own = own
        self._twins = {f"--no-{flag[2:]}": flag for flag, it in own.items() if it.is_flag and it.expose_value}
        self.takes = _arities(own) | dict.fromkeys(self._twins, Takes.NOTHING)
        self.words: list[str] = []
        self.arguments: list[str] = []
        self.defaults: dict[str | None, object] = {}  # Those asked for. No word could make one outrank a variable.
        self.notes: list[str] = []
        self.faults: list[str] = []

    def add_all(self, typed: Sequence[Setting], mapping: Mapping[str, Any]) -> None:
        """Of one flag, or its `--no-` twin, the last source counts. There, the last counts unless it is repeatable."""
        files = [in_file(it.values[0], self.takes) for it in typed if it.flag == CONFIG and it.values]
        others = [it for it in typed if not (it.flag == CONFIG and it.values)]
        in_force: dict[str, list[Setting]] = {}
        for source in (in_mapping(mapping, self.takes, "args"), *files, others):
            given: dict[str, list[Setting]] = {}
            for setting in source:
                subject = (setting.flag or MODEL).removeprefix("--").removeprefix("no-")
                adds = subject == "model" or (setting.flag in self.own and self.own[setting.flag].multiple)
                given[subject] = [*given.get(subject, ()), setting] if adds else [setting]
            in_force |= given
        for settings in in_force.values():
            for setting in settings:
                self._add(setting)

    def _add(self, setting: Setting) -> None:
        flag, values, _ = setting
        if not flag:
            self.arguments += values
        elif flag not in self.takes:
            self.faults.append(f"Drop {setting}: there is no such flag.{did_you_mean(flag, self.takes)}")
        elif bool(values) == (self.takes[flag] is Takes.NOTHING):
            self.faults.append(f"{setting} {'takes no' if values else 'needs a'} value.")
        elif flag == CONFIG:
            self.faults.append(f"Drop {setting}: one config file cannot name another.")
        elif flag == MODEL:
            self.arguments = values + self.arguments
        elif flag in self._twins:
            self._reset(self._twins[flag])
        elif meaning := vllm.meaning_of(flag, values):
            self._translate(setting, meaning)
        elif flag in self.own:
            self.words += [word for value in values for word in (flag, value)] or [flag]
        else:
            self.faults.append(f"Drop {setting}: this command does not take it.")

    def _translate(self, setting: Setting, meaning: vllm.Meaning) -> None:
        if meaning.refused:
            return self.faults.append(f"Drop {setting}: {meaning.reason}.")
        if not self.own.keys() >= set(meaning.words[::2]):
            return self.faults.append(f"Drop {setting}: this command does not take it.")
        self.words += meaning.words
        if not meaning.words and setting.flag in self.own:
            self._reset(setting.flag)
        effect = f"is read as {shlex.join(meaning.words)}" if meaning.words else "has no effect"
        self.notes.append(f"{setting} {effect}: {meaning.reason}." if meaning.reason else f"{setting} {effect}.")

    def _reset(self, flag: str) -> None:
        self.defaults[self.own[flag].name] = self.own[flag].default


def _arities(own: Mapping[str, TyperOption]) -> dict[str, Takes]:
    takes = {flag: Takes.ONE if callable(entry) else Takes.NOTHING for flag, entry in vllm.FLAGS.items()}
    for flag, option in own.items():
        takes[flag] = Takes.NOTHING if option.is_flag else Takes.SEVERAL if option.multiple else Takes.ONE
    return takes | dict.fromkeys(vllm.LISTS, Takes.SEVERAL) | dict.fromkeys((MODEL, CONFIG), Takes.ONE)


def _unlike_vllm(ctx: Any, own: Mapping[str, TyperOption]) -> str:
    """The flags that would give vLLM's defaults, where nothing was said."""
    unsaid = (it for it in vllm.DEFAULTS if it in own and ctx.get_parameter_source(own[it].name).name == "DEFAULT")
    return " ".join(f"{flag} {vllm.DEFAULTS[flag]}" for flag in unsaid)
