import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest
import typer

from tests.server.cli.reading import read
from trueodds.engine import EngineConfig, StartupError
from trueodds.server.arguments.command import parse_mapping
from trueodds.server.cli import check_environment
from trueodds.server.config import Limits, ServerConfig, as_flags, flag_of
from trueodds.server.flags import BatchFlags, ClusterFlags, PerplexityFlags, ServeFlags

ROOT = Path(__file__).parents[3]
TEMPLATE = "{{ messages[0].content }} é\n"


def variable_of(name):
    return f"TRUEODDS_{name.upper()}"


def parsed(command, *words):
    return read(command, *words).flags


def flags_from(args):
    return parse_mapping(ClusterFlags, args).flags


def other_value(flag):
    """Text for a flag that differs from its default."""
    special = {
        "task": "embed",
        "dtype": "float16",
        "quantization": "int8",
        "arithmetic": "bf16",
        "kv_cache_dtype": "float16",
        "template_date": "2026-01-31",
        "device": "cpu",
        "logprobs_mode": "raw_logits",
        "generation_config": "auto",
        "engine_process": "on",
        "log_format": "json",
        "log_level": "error",
        "allowed_origins": "https://example.com",
        "lora_modules": "name=path",
        "weights_dir": ROOT,
    }
    return special.get(flag.name, True if flag.default is False else __file__ if "ssl" in flag.name else "7")


@pytest.mark.parametrize(("command", "kind"), [("serve", ServeFlags), ("cluster", ClusterFlags)])
def test_every_flag_is_also_a_variable(command, kind, monkeypatch):
    refused = ("ssl_ca_certs", "weights_dir", "admin_key", "seed") if kind is ClusterFlags else ()
    settable = [flag for flag in fields(kind) if flag.name not in refused]
    values = {flag.name: other_value(flag) for flag in settable}
    words = [flag_of(name) + f"={value}" * (value is not True) for name, value in values.items() if name != "model"]
    from_flags, plain = parsed(command, values["model"], *words), parsed(command, "plain")
    assert plain == kind(model="plain")
    assert [name for name in values if getattr(from_flags, name) == getattr(plain, name)] == []
    for name, value in values.items():
        monkeypatch.setenv(variable_of(name), str(value))
    assert parsed(command) == from_flags
    assert parsed(command, "--port", "9").port == 9


def test_a_configuration_file_is_read_as_the_command_line_and_outranks_a_variable(monkeypatch):
    monkeypatch.setenv("TRUEODDS_API_KEY", "one two")
    monkeypatch.setenv("TRUEODDS_THREADS", "3")
    flags = flags_from({"model": "m", "threads": 2, "exact": True, "kv_cache_memory": 4096, "allowed_origins": ["*"]})
    assert flags == parsed("cluster", "m", "--threads=2", "--exact", "--kv-cache-memory=4KiB", "--allowed-origins=*")
    assert (flags.threads, flags.api_key) == (2, ["one", "two"])


def test_the_engine_s_settings_become_flags():
    sources = "".join(file.read_text() for file in (ROOT / "engine").rglob("*.py") if file.name != "errors.py")
    named = set(re.findall(r"(?:EngineConfig|AsyncEngine)\.\w+", sources))
    assert {"EngineConfig.max_model_len", "AsyncEngine.max_waiting", "AsyncEngine.max_unread_tokens"} <= named
    assert set(map(as_flags, named)) <= {flag_of(flag.name) for flag in fields(ServeFlags)}
    assert re.findall(r"--[a-z-]+", sources) == ["--help"]
    assert as_flags("add EngineConfig.device=cpu.") == "add --device cpu."


def test_every_setting_of_the_engine_and_the_server_has_a_flag():
    settings = {flag.name for config in (EngineConfig, ServerConfig, Limits) for flag in fields(config)}
    assert settings - {flag.name for flag in fields(ClusterFlags)} == {"limits", "speculation", "model_aliases"}
    flags = ServeFlags(model="m", no_speculation=True, threads=3, max_n=5)
    assert flags.engine_config() == EngineConfig("m", speculation=False, threads=3)
    assert flags.server_config() == ServerConfig(served_model_name="m", limits=Limits(max_n=5))


def test_the_manual_lists_every_flag_as_it_is_declared():
    def row(flag):
        stated = get_args(flag.type)[1].show_default
        default = stated if isinstance(stated, str) else flag.default
        shown = f"`{default}` " if default and isinstance(default, str | int | float) else ""
        return f"| `--{flag.name.replace('_', '-')}` | {shown}| {get_args(flag.type)[1].help} |"

    listed = [line for line in (ROOT / "docs/flags.md").read_text().splitlines() if line.startswith("| `--")]
    assert sorted(listed) == sorted(row(flag) for flag in fields(ClusterFlags) if flag.name != "model")


def test_the_manual_and_the_container_files_name_only_real_variables():
    files = [*ROOT.glob("docs/*.md"), *(path for path in ROOT.glob("docker/*") if path.is_file())]
    named = {name for file in files for name in re.findall(r"TRUEODDS_[A-Z_]+", file.read_text())}
    assert "TRUEODDS_API_KEY" in named
    assert named <= {variable_of(flag.name) for flag in fields(ClusterFlags)}


def test_a_misspelt_variable_is_reported_without_its_value(caplog):
    check_environment({"TRUEODDS_API_KEYS": "secret", "TRUEODDS_PORT": "1", "HOME": "/"})
    assert caplog.messages == [
        "TRUEODDS_API_KEYS is no setting of this command, and is ignored. Did you mean TRUEODDS_API_KEY?"
    ]


@pytest.mark.parametrize(
    ("kind", "ignored"),
    [(ClusterFlags, "WINDOW"), (BatchFlags, "WINDOW PORT"), (PerplexityFlags, "SEED PORT LORA_MODULES")],
)
def test_another_command_s_variable_is_reported(caplog, kind, ignored):
    check_environment({f"TRUEODDS_{name}": "1" for name in ("SEED", "WINDOW", "PORT", "LORA_MODULES", "THREADS")}, kind)
    assert [it.split()[0].removeprefix("TRUEODDS_") for it in caplog.messages] == ignored.split()


@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_does_not_leave_the_server_open(value):
    with pytest.raises(StartupError, match="TRUEODDS_API_KEY is empty"):
        check_environment({"TRUEODDS_API_KEY": value})
    with pytest.raises(StartupError, match="--api-key"):
        ServeFlags(model="m", api_key=[value])


SIZES = {"4096": 4096, "2 KiB": 2048, "1.5GB": 15 * 10**8, "1gi": 2**30, "512Mi": 2**29, "3T": 3 * 10**12, " 7B ": 7}


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes(text, size):
    assert parsed("serve", "m", "--kv-cache-memory", text).kv_cache_memory == size


@pytest.mark.parametrize("text", ["1,5GB", "1 500 MB", "2GB free", "0", "0.1", "-4", "1e9", "", "lots"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(typer.BadParameter, match="not a size"):
        parsed("serve", "m", f"--kv-cache-memory={text}")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"max_model_length": 5}, "Did you mean --max-model-len?"),
        ({"exact": "maybe"}, "exact must be true or false"),
        ({"revision": True}, "revision must be a string or a number"),
        ({"threads": [1, 2]}, "threads must be a string or a number"),
        ({"threads": "many"}, "--threads"),
        ({"kv_cache_memory": "1,5GB"}, "not a size"),
        ({"model": None}, "MODEL"),
        ({"allowed_origins": "example.com"}, "an origin such as"),
        ({"replicas": 3, "max_replicas": 2}, "--max-replicas"),
    ],
)
def test_a_mistake_in_a_configuration_file_is_named(values, cause):
    with pytest.raises(StartupError, match=re.escape(cause)):
        flags_from({"model": "m"} | values)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_is_read_as_editors_save_it(tmp_path, encoding):
    (file := tmp_path / "chat.jinja").write_bytes(TEMPLATE.encode(encoding))
    assert ServeFlags(model="m", chat_template=str(file)).server_config().chat_template == TEMPLATE


@pytest.mark.parametrize("saved", [None, b"", b'{"chat_template": "{{ messages }}"}', TEMPLATE.encode("cp1252")])
def test_a_file_that_is_no_template_is_refused(tmp_path, saved):
    if saved is not None:
        (tmp_path / "chat.jinja").write_bytes(saved)
    with pytest.raises(StartupError, match="--chat-template"):
        ServeFlags(model="m", chat_template=str(tmp_path / "chat.jinja")).server_config()
