"""A command that takes vLLM's flags and a config file beside its own. typer sees only its own."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperOption

from trueodds.engine import StartupError
from trueodds.server.arguments import vllm
from trueodds.server.arguments.settings import CONFIG, MODEL, Setting, Takes, in_file, in_mapping, in_words
from trueodds.server.errors import did_you_mean

_USAGE_ERROR: Any = typer.BadParameter.__base__  # typer does not export it.


class Parsed(NamedTuple):
    flags: Any
    notes: list[str]  # How each of vLLM's flags was read. They wait for the flags that set up the log.


class Command(TyperCommand):
    """Its result is `Parsed`. A mapping as the context's `obj` is read as a config file is."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [it for it in self.get_params(ctx) if isinstance(it, TyperOption)]
        own = {flag: option for option in options for flag in option.opts}
        # vLLM has a twin for each switch. It must outrank a variable, which no word for typer could.
        twins = {f"--no-{flag[2:]}": it.name for flag, it in own.items() if it.is_flag and it.expose_value}
        takes = _arities(own) | dict.fromkeys(twins, Takes.NOTHING)
        settings = _in_force(in_words(args, takes), takes, ctx.obj or {})
        reading = _Reading(takes)
        for setting in settings:
            if setting.values or setting.flag not in twins:
                reading.add(setting)
        if reading.faults and not {"-h", "--help"} & set(args):
            ctx.fail("\n".join(reading.faults))
        left = super().parse_args(ctx, [*reading.words, "--", *reading.arguments])
        last = {_subject(setting): setting.flag for setting in settings}
        ctx.params |= {twins[flag]: False for flag in last.values() if flag in twins}
        ctx.meta["notes"] = reading.notes and reading.notes + _about_defaults(ctx, own)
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
    """Every fault is kept, so that one try names all that must change."""

    def __init__(self, takes: Mapping[str, Takes]) -> None:
        self._takes = takes
        self.words: list[str] = []
        self.arguments: list[str] = []
        self.notes: list[str] = []
        self.faults: list[str] = []

    def add(self, setting: Setting) -> None:
        flag, values, _ = setting
        if not flag:
            self.arguments += values
        elif flag not in self._takes:
            self.faults.append(f"Drop {setting}: there is no such flag.{did_you_mean(flag, self._takes)}")
        elif bool(values) == (self._takes[flag] is Takes.NOTHING):
            self.faults.append(f"{setting} {'takes no' if values else 'needs a'} value.")
        elif flag == MODEL:
            self.arguments.insert(0, *values)
        elif (meaning := _meaning_of(setting)) is None:
            self.words += [word for value in values for word in (flag, value)] or [flag]
        elif meaning.refused:
            self.faults.append(f"Drop {setting}: {meaning.reason}.")
        else:
            self.words += meaning.words
            effect = f"is read as {shlex.join(meaning.words)}" if meaning.words else "has no effect"
            self.notes.append(f"{setting} {effect}{meaning.reason and ': '}{meaning.reason}.")


def _meaning_of(setting: Setting) -> vllm.Meaning | None:
    entry = vllm.FLAGS.get(setting.flag)
    return entry(setting.values) if callable(entry) else entry


def _arities(own: Mapping[str, TyperOption]) -> dict[str, Takes]:
    takes = {flag: Takes.ONE if callable(entry) else Takes.NOTHING for flag, entry in vllm.FLAGS.items()}
    for flag, option in own.items():
        takes[flag] = Takes.NOTHING if option.is_flag else Takes.SEVERAL if option.multiple else Takes.ONE
    return takes | dict.fromkeys(vllm.LISTS, Takes.SEVERAL) | dict.fromkeys((MODEL, CONFIG), Takes.ONE)


def _in_force(typed: Sequence[Setting], takes: Mapping[str, Takes], mapping: Mapping[str, Any]) -> list[Setting]:
    """What is typed replaces a file's setting of the same flag, or of its `--no-` twin."""
    settings = list(in_mapping(mapping, takes, "args"))
    files = [in_file(it.values[0], takes) for it in typed if it.flag == CONFIG and it.values]
    for later in (*files, [it for it in typed if not (it.flag == CONFIG and it.values)]):
        replaced = {_subject(setting) for setting in later}
        settings = [setting for setting in settings if _subject(setting) not in replaced] + later
    if nested := next((it for it in settings if it.flag == CONFIG and it.file), None):
        raise StartupError(f"Drop {nested}: one config file cannot name another.")
    return settings


def _subject(setting: Setting) -> str:
    return (setting.flag or MODEL).removeprefix("--").removeprefix("no-")


def _about_defaults(ctx: Any, own: Mapping[str, TyperOption]) -> list[str]:
    unsaid = (it for it in vllm.DEFAULTS if it in own and ctx.get_parameter_source(own[it].name).name == "DEFAULT")
    flags = " ".join(f"{flag} {vllm.DEFAULTS[flag]}" for flag in unsaid)
    return [f"Some defaults are not vLLM's. For those, add {flags}"] * bool(flags)
