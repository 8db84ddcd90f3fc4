"""vLLM's command lines and config files."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.server.asking import choice, post, refusal
from tests.server.cli.reading import read
from tests.server.process import COMMAND, Server
from trueodds.engine import SamplingParams, StartupError
from trueodds.server.arguments import vllm
from trueodds.server.cli import app

# What follows the model in the one-GPU lines of github.com/vllm-project/recipes, and the flags that must be dropped.
HOPPER = "async-scheduling: true\nno-enable-prefix-caching: true\nmax-num-batched-tokens: 8192\n"
RECIPES = {
    "Phi-4": ("--host 0.0.0.0 --max-model-len 4000", None, []),
    "Gemma 4": ("--max-model-len 32768 --gpu-memory-utilization 0.90", None, []),
    "Gemma 4, video": ("--max-model-len 8192 --limit-mm-per-prompt image=4,video=1", None, []),
    "LFM2.5": ("--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser lfm2", None, []),
    "gpt-oss, A100": ("--async-scheduling", None, []),
    "Nemotron 3": ("--trust-remote-code --async-scheduling --kv-cache-dtype auto --tensor-parallel-size 1", None, []),
    "Ministral 3": (
        "--tokenizer_mode mistral --config_format mistral --load_format mistral "
        "--enable-auto-tool-choice --tool-call-parser mistral",
        None,
        ["--tokenizer-mode", "--config-format", "--load-format"],
    ),
    "gpt-oss, Hopper": (
        "--tensor-parallel-size 1",
        HOPPER + "max-cudagraph-capture-size: 2048\nstream-interval: 20\n",
        ["no-enable-prefix-caching"],
    ),
    "Llama 3.3": (
        "--tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240",
        "kv-cache-dtype: fp8\n" + HOPPER,
        ["kv-cache-dtype", "no-enable-prefix-caching"],
    ),
}
SPELLED_ALIKE = {"--served-model-name", "--max-model-len", "--max-num-batched-tokens", "--log-level"}


def flags_of(line, command="serve"):
    return read(command, *shlex.split(line)).flags


def faults(line):
    with pytest.raises(Exception, match=r"Drop|value|valid|words") as refused:
        flags_of(line)
    assert refused.value.exit_code == 2
    return refused.value.format_message()


@pytest.fixture
def config(tmp_path):
    def written(text, encoding="utf-8"):
        (file := tmp_path / "vllm.yaml").write_bytes(text.encode(encoding))
        return f"--config {file}"

    return written


@pytest.mark.parametrize(("line", "file", "dropped"), RECIPES.values(), ids=RECIPES)
def test_a_published_recipe_is_read_or_names_all_that_must_go(config, line, file, dropped):
    def whole():
        return f"m {config(file) if file else ''} {line}"

    if dropped:
        assert re.findall(r"^Drop ([a-z-]+)", faults(whole()), re.MULTILINE) == dropped
    for flag in dropped:
        line = re.sub(flag.replace("-", ".") + r" \S+", "", line)
        file = file and re.sub(f"{flag}:.*", "", file)
    assert flags_of(whole()).model == "m"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--port 1 --model m", "m --port 1"),
        ("--model=m --max_num_seqs=3 --chat_template a_b.c=d", "m --max-num-seqs 3 --chat-template a_b.c=d"),
        ("m --served-model-name a b c --port 1", "m --served-model-name a --model-alias b --model-alias c --port 1"),
        ("m --api-key a b", "m --api-key a --api-key b"),
        ("--api-key a b --model m", "m --api-key a --api-key b"),
        ("--api-key a m", "m --api-key=a"),
        ("--served-model-name a m", "m --served-model-name=a"),
        ("--enable-prefix-caching m", "m"),
        ("--port 1 -- m", "m --port 1"),
        ("m --max-model-len 4k --max-num-batched-tokens 4K", "m --max-model-len 4000 --max-num-batched-tokens 4096"),
        ("m --max-model-len 32.3k", "m --max-model-len 32300"),
        ("m --max-model-len -1 --max-logprobs -1", "m"),
        ("m --kv-cache-memory-bytes 2G", "m --kv-cache-memory 2GiB"),
        ("m --max-model-len 9 --max-model-len auto", "m"),
        ("m --served-model-name a b --served-model-name c", "m --served-model-name c"),
        ("m --log-level WARNING", "m --log-level warning"),
        ("m --api-key -k --revision=--port", "m --api-key=-k --revision=--port"),
        ("m --dtype half", "m --dtype float16"),
        ("m --generation-config auto --generation-config vllm", "m --generation-config openai"),
        ("m -tp 1 -pp=1 -O3 -O 2 -cc.mode=0 --compilation-config.mode 0 -q awq_marlin", "m"),
        ("m --limit-mm-per-prompt image=0 audio=0", "m"),
        ("m --runner pooling --convert embed", "m --task embed"),
        ("""m --lora-modules a=b '{"name": "c", "path": "d"}'""", "m --lora-modules a=b --lora-modules c=d"),
        ("m --exact --no-exact --no-enforce-eager", "m"),
        ("m --no-exact --exact", "m --exact"),
    ],
)
def test_their_spelling_is_ours(theirs, ours):
    assert flags_of(theirs) == flags_of(ours)
    assert flags_of(theirs).model == "m"


def test_each_of_their_flags_gets_a_line_and_ours_get_none(monkeypatch):
    monkeypatch.setenv("TRUEODDS_HOST", "::1")
    line = "m --dtype half -tp 1 --api-key secret other --generation-config auto"
    assert read("serve", *line.split()).notes == [
        "--dtype is read as --dtype float16.",
        "--tensor-parallel-size has no effect: a model always runs on one device.",
        "Some defaults are not vLLM's. For those, add --logprobs-mode raw_logprobs",
    ]
    assert read("serve", "m", "--dtype", "float16", "--max-model-len", 9, "--served-model-name", "a").notes == []


def test_the_manual_shows_the_lines_that_are_logged():
    page = (Path(__file__).parents[3] / "docs/migration.md").read_text()
    line, shown = re.search(r"trueodds (serve --model .*)\n```\n\n```text\n([^`]*)", page).groups()
    assert read(*line.split()).notes == shown.splitlines()


@pytest.mark.parametrize("flag", vllm.FLAGS)
def test_every_entry_gets_a_line_or_a_refusal(flag):
    words = [flag, *["1"] * callable(vllm.FLAGS[flag])]
    try:
        notes = read("serve", "m", *words).notes
    except Exception as error:
        assert flag in getattr(error, "format_message", error.__str__)()
    else:
        assert flag in SPELLED_ALIKE or notes[0].startswith(flag)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --tensor-parallel-size 4", "trueodds cluster MODEL --replicas 4"),
        ("m --quantization fp8", "a quantized checkpoint needs no flag"),
        ("m --disable-log-request", "Did you mean --disable-log-requests?"),
        ("m --tool-call-parser", "--tool-call-parser needs a value"),
        ("m --config", "--config needs a value"),
        ("m --enable-prefix-caching=false", "takes no value"),
        ("m --max-model-len 1.5K", "--max-model-len"),
        ("m --model other", "more words than flags"),
        ("m --reasoning-parser --api-key=k", "--reasoning-parser needs a value"),
        ("m --served-model-name --api-key k", "--served-model-name needs a value"),
        ("m --api-key --port 9", "--api-key needs a value"),
        ("m --port.x 5", "no such flag"),
        ("m --runner draft", "use --task"),
        (f"m --max-model-len {'9' * 400}k", "--max-model-len"),
    ],
)
def test_what_cannot_be_honoured_says_the_way_forward(line, cause):
    assert cause in faults(line)


@pytest.mark.parametrize(
    "line",
    [
        "m --hf-token secret --api-keys=secret --api-kee secret",
        "m --api-key=a secret",
        "--api-key a b secret m",
        "m --api-key a -secret",
    ],
)
def test_a_refusal_shows_no_secret(line):
    assert "secret" not in faults(line)


def test_a_value_that_means_our_default_outranks_a_variable(monkeypatch):
    for name, value in {"QUANTIZATION": "int4", "MAX_MODEL_LEN": "512", "MAX_LOGPROBS": "3"}.items():
        monkeypatch.setenv(f"TRUEODDS_{name}", value)
    flags = flags_of("m -q awq --max-model-len auto --max-logprobs -1")
    assert (flags.quantization, flags.max_model_len, flags.max_logprobs) == (None, None, None)


def test_another_command_names_the_flag_as_it_was_typed():
    with pytest.raises(Exception, match="Drop --shutdown-timeout: this command does not take it"):
        flags_of(f"--model m -i {__file__} -o out --shutdown-timeout 5", "run-batch")


def test_they_stay_out_of_the_help():
    shown = CliRunner().invoke(app, ["serve", "-tp", "4", "--help"], env={"COLUMNS": "200"}).output
    listed = set(re.findall(r"--[a-z-]+", shown))
    assert "--max-model-len" in listed
    assert not listed & {"--model", "--config", "--seed", "--max-logprobs", "--tensor-parallel-size"}


def test_a_seed_repeats_a_run_whose_requests_have_none(load):
    def run(seed):
        engine, params = load(seed=flags_of(f"m --seed {seed}").engine_config().seed), SamplingParams(max_tokens=8)
        return [tuple(it.token_ids) for _ in range(2) for it in engine.generate([[5, 6], [5, 6]], params)]

    assert run(1) == (first := run(1))
    assert len({*first, *run(-1)}) == 8


def test_a_cluster_refuses_one_seed_for_all_replicas():
    with pytest.raises(StartupError, match="Drop --seed"):
        flags_of("m --seed 1", "cluster")


FILE = """\
# Café
model: m
served_model_name: [a, b]
revision: 1.10
api-key:
  - 0123
  - no
engine-process: on
template-date: 2026-01-31
max-model-len: 4K
enforce-eager: True
trust-remote-code: false
enable-log-requests: false
tokenizer: null
chat-template:
lora-modules: []
enable-sleep-mode: false
compilation-config:
  mode: 0
"""
LINE = (
    "--served-model-name a b --revision 1.10 --api-key 0123 no --engine-process on --template-date 2026-01-31 "
    "--max-model-len 4096 --enforce-eager"
)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_is_its_command_line(config, encoding, line_end):
    assert flags_of(config(FILE.replace("\n", line_end), encoding)) == flags_of(f"m {LINE}")


def test_what_is_typed_outranks_the_file_and_that_a_variable(config, monkeypatch):
    monkeypatch.setenv("TRUEODDS_TRUST_REMOTE_CODE", "1")
    monkeypatch.setenv("TRUEODDS_REVISION", "main")
    flags = flags_of(f"other --api-key new {config(FILE)} --no-enforce-eager --served-model-name c")
    assert (flags.model, flags.api_key, flags.model_name, flags.model_alias) == ("other", ["new"], "c", None)
    assert (flags.enforce_eager, flags.trust_remote_code, flags.revision) == (False, False, "1.10")
    assert flags_of(f"m {config('enable-prefix-caching: false')} --enable-prefix-caching").model == "m"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold lines"),
        ("- a", "must hold lines"),
        ("api-key: secret: 1", "line 1, column 16"),
        ("api-key: *secret", "line 1, column 10"),
        ("api-key:", "api-key in .* is empty"),
        ("api_key: []", "api_key in .* is empty"),
        ("exact: sometimes", "exact must be true or false"),
        ("port: [1, 2]", "port must be a string or a number"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(config, text, cause):
    with pytest.raises(StartupError, match=cause) as refused:
        flags_of(f"m {config(text)}")
    assert "secret" not in str(refused.value)


def test_a_config_file_cannot_name_another_and_a_quoted_null_is_text(config):
    assert "cannot name another" in faults(f"m {config('config: other.yaml')}")
    assert flags_of("m " + config('api-key: "null"')).api_key == ["null"]


def test_a_missing_config_file_is_named():
    with pytest.raises(StartupError, match=r"No such file.*absent\.yaml"):
        flags_of("m --config absent.yaml")


def test_their_line_starts_a_server_that_does_as_it_says(tmp_path, long_model):
    line = (
        f"serve --model {long_model} --port 0 --served_model_name first second --max-model-len 1K -tp 1 --seed 5 "
        "--max-logprobs 3 --kv-cache-memory-bytes 8M --enable-prefix-caching --threads 1 --device cpu --log-format json"
    )
    with Server(tmp_path, [COMMAND, *line.split()]) as server, server.client() as http:
        assert '"message": "--max-model-len is read as --max-model-len 1024."' in server.log
        assert [(it["id"], it["max_model_len"]) for it in http.get("/v1/models").json()["data"]] == [
            ("first", 1024),
            ("second", 1024),
        ]
        assert http.get("/v1/models/second").json()["id"] == "second"
        assert post(http, model="second", prompt="Hi", max_tokens=1)["model"] == "first"
        assert len(choice(http, prompt="Hi", max_tokens=1, logprobs=3)["logprobs"]["top_logprobs"][0]) >= 3
        for param, count in {"logprobs": 4, "prompt_logprobs": -1}.items():
            error = refusal(http, prompt="Hi", **{param: count})
            assert error["param"] == param and "--max-logprobs" in error["message"]
        scored = http.post("/v1/logprobs", json={"prompt": "Hi", "continuations": ["a"], "top_logprobs": 4})
        assert "--max-logprobs" in scored.json()["error"]["message"]
