"""Downloads, against a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download

from tests.adapters import write_adapter
from tests.engine.models.driving import edit_json
from tests.ggml import write_gguf
from tests.pooling.checkpoints import add_modules, dense, pooling, write
from tests.tiny import write_checkpoint
from trueodds.engine import Engine, EngineConfig, StartupError
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.hub import find_adapter
from trueodds.engine.checkpoint.lora import LORA_FILES

COMMIT = "a" * 40
ROUTE = re.compile(r"(?:/api/models)?/maker/(?P<model>\w+)/(?P<verb>\w+)/(?P<revision>\w+)/?(?P<file>[^?]*)")


class Hub(BaseHTTPRequestHandler):
    """Has `server.folder` as maker/open and, with its files withheld, as maker/gated."""

    def do_GET(self):
        self.server.requests.append(self.path)
        model, verb, revision, file = ROUTE.match(self.path).groups()
        files = {path.relative_to(self.server.folder).as_posix(): path for path in self.server.folder.rglob("*.*")}
        if model not in ("open", "gated"):
            self.reply(404, error="RepoNotFound")
        elif revision not in ("main", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif verb == "revision":
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": f"maker/{model}", "sha": COMMIT, "siblings": siblings}).encode())
        elif verb == "tree":
            tree = [
                {"type": "file", "path": name, "size": path.stat().st_size, "oid": digest(path.read_bytes())}
                for name, path in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif model == "gated":
            self.reply(401, error="GatedRepo")
        elif file not in files:
            self.reply(404, error="EntryNotFound")
        else:
            self.reply(200, files[file].read_bytes())

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = write_checkpoint(tmp_path / "published", tokenizer=True), []
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def downloaded(hub):
    return {route["file"] for path in hub.requests if (route := ROUTE.match(path))["verb"] == "resolve"}


def test_only_what_is_needed_is_downloaded(hub):
    needed = {path.name for path in hub.folder.iterdir()}
    (hub.folder / "original").mkdir()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "original/tokenizer.model"):
        (hub.folder / name).write_text(name)
    assert Checkpoint.open("maker/open").tokenizer.chat_template
    assert downloaded(hub) == needed


@pytest.mark.parametrize("family", ["bert", "mistral"])
@pytest.mark.parametrize("cached_by_transformers", [False, True])
def test_an_embedder_s_own_files_are_downloaded_once(hub, tmp_path, cached_by_transformers, family):
    hub.folder = add_modules(write(tmp_path / "embedder", family), pooling("cls"), dense(64, 8))
    if cached_by_transformers:
        snapshot_download("maker/open", allow_patterns=["config.json", "token*", "model.safetensors"])
    first = Checkpoint.open("maker/open").pooling
    assert first.modes == ["cls"] and (first.dense[0].folder / "model.safetensors").is_file()
    hub.requests.clear()
    assert (Checkpoint.open("maker/open").pooling, hub.requests) == (first, [])


@pytest.mark.parametrize("offline", [False, True])
def test_an_encoder_without_such_files_starts_again_without_the_hub(hub, tmp_path, monkeypatch, offline):
    hub.folder = write(tmp_path / "encoder")
    snapshot_download("maker/open") if offline else Checkpoint.open("maker/open")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert Checkpoint.open("maker/open").pooling.guessed and hub.requests == []


def test_an_adapter_is_downloaded_once_and_alone(hub):
    write_adapter(hub.folder, hub.folder)
    folder = find_adapter("maker/open", LORA_FILES)
    assert downloaded(hub) == {file.name for file in folder.iterdir()} == set(LORA_FILES)
    hub.requests.clear()
    assert (find_adapter("maker/open", LORA_FILES), hub.requests) == (folder, [])


def test_the_shards_that_an_index_lists_are_downloaded(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "part-1.safetensors")
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "part-1.safetensors"}}))
    assert Checkpoint.open("maker/open").weights.parameter_count > 0


@pytest.mark.parametrize("offline", [False, True])
def test_a_second_start_asks_the_hub_nothing(hub, monkeypatch, offline):
    first = Checkpoint.open("maker/open")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert Checkpoint.open("maker/open").folder == first.folder
    assert hub.requests == []


def test_a_damaged_download_is_mended_by_doing_as_the_error_says(hub):
    stored = (Checkpoint.open("maker/open").folder / "model.safetensors").resolve()
    stored.chmod(0o644)
    stored.write_bytes(stored.read_bytes()[:-1])
    with pytest.raises(StartupError, match=f"model.safetensors is truncated .* delete {re.escape(str(stored))} "):
        Checkpoint.open("maker/open")
    stored.unlink()
    assert Checkpoint.open("maker/open").weights.parameter_count > 0


def test_a_model_that_cannot_be_served_is_refused_before_its_weights_come(hub):
    edit_json(hub.folder / "config.json", architectures=["LlamaForTokenClassification"])
    with pytest.raises(StartupError, match="does not predict the next token"):
        Checkpoint.open("maker/open")
    assert "model.safetensors" not in downloaded(hub)


@pytest.mark.parametrize(
    ("name", "text", "settings", "said"),
    [
        ("tokenizer.json", None, {}, "maker/open has no tokenizer. With EngineConfig.tokenizer"),
        ("tokenizer.json", '{"cut', {}, "tokenizer.json is not valid JSON.* EngineConfig.tokenizer"),
        ("tokenizer.json", "{}", {}, "Cannot load the tokenizer.* EngineConfig.tokenizer"),
        ("generation_config.json", '{"eos_token_id": "2"}', {}, "eos_token_id"),
        ("generation_config.json", "{}", {"max_model_len": 513}, "beyond the model's 512 positions"),
        ("generation_config.json", "{}", {"task": "embed", "enable_lora": True}, "needs a model that generates"),
    ],
)
def test_so_is_one_whose_small_files_will_not_do(hub, name, text, settings, said):
    (hub.folder / name).unlink() if text is None else (hub.folder / name).write_text(text)
    with pytest.raises(StartupError, match=said):
        Engine(EngineConfig("maker/open", **settings), vet=Checkpoint.require_tokenizer)
    assert "model.safetensors" not in downloaded(hub)


def test_so_is_an_embedder_whose_dense_layer_is_not_as_its_config_says(hub, tmp_path):
    hub.folder = add_modules(write(tmp_path / "embedder"), pooling(), dense(64, 8))
    edit_json(hub.folder / "2_Dense" / "config.json", out_features=9)
    with pytest.raises(StartupError, match=r"2_Dense: it has .*\(8, 64\).* should have .*\(9, 64\)"):
        Checkpoint.open("maker/open")
    assert "model.safetensors" not in downloaded(hub)


def test_a_model_without_a_tokenizer_is_fetched_once_it_is_given_one(hub, tmp_path):
    (hub.folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError):
        Checkpoint.open("maker/open", vet=Checkpoint.require_tokenizer)
    other = write_checkpoint(tmp_path / "other", tokenizer=True)
    opened = Checkpoint.open("maker/open", tokenizer=str(other), vet=Checkpoint.require_tokenizer)
    assert opened.token_limit == 268 and opened.folder / "model.safetensors" in opened.files


@pytest.mark.parametrize(
    ("model", "revision", "offline", "said"),
    [
        ("maker/gated", None, False, "maker/gated is gated. Accept its terms at https://huggingface.co/maker/gated"),
        ("maker/misspelled", None, False, "no folder or hub model named 'maker/misspelled'"),
        ("maker/not a name", None, False, "Cannot get the model 'maker/not a name'"),
        ("", None, False, "Cannot get the model ''"),
        ("maker/open", "absent", False, "has no revision 'absent'"),
        ("maker/open", None, True, "HF_HUB_OFFLINE forbids"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_clear_line(hub, monkeypatch, model, revision, offline, said):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(StartupError) as raised:
        Checkpoint.open(model, revision=revision)
    assert said in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.fixture
def quants(hub, tmp_path):
    """The last four are no real files."""
    write_gguf(tmp_path / "whole").rename(hub.folder / "m-Q4_K_M.gguf")
    write_gguf(tmp_path / "split", "Q8_0", split_max_tensors=20)
    (hub.folder / "m_q4_0-it.gguf").write_bytes((hub.folder / "m-Q4_K_M.gguf").read_bytes())
    (hub.folder / "Q8_0").mkdir()
    for part in (tmp_path / "split").glob("*.gguf"):
        part.rename(hub.folder / "Q8_0" / part.name)
    for name in "m-UD-Q4_K_M", "m-BF16", "mmproj-F16", "mmproj-Q8_0":
        (hub.folder / f"{name}.gguf").write_text(name)


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", {"m-Q4_K_M.gguf"}),
        ("Q4_0", {"m_q4_0-it.gguf"}),
        ("m-Q4_K_M.gguf", {"m-Q4_K_M.gguf"}),
        ("Q8_0", {"Q8_0/model-00001-of-00002.gguf", "Q8_0/model-00002-of-00002.gguf"}),
    ],
)
def test_a_tag_downloads_its_own_gguf_files_once(hub, quants, tag, files):
    first = Checkpoint.open(f"maker/open:{tag}")
    assert downloaded(hub) == files
    hub.requests.clear()
    assert Checkpoint.open(f"maker/open:{tag}").files == first.files
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "offline", "said"),
    [
        ("maker/open:F16", False, "has no GGUF file tagged 'F16'. It has .*m-Q4_K_M.gguf"),
        ("maker/open:", False, "has no GGUF file tagged ''"),
        ("maker/misspelled:Q4_K_M", False, "no folder or hub model named 'maker/misspelled'"),
        ("maker/gated:Q4_K_M", False, "is gated"),
        ("maker/open:Q4_K_M", True, "HF_HUB_OFFLINE forbids"),
        ("models/absent.gguf", False, "There is no folder or file models/absent.gguf"),
    ],
)
def test_a_gguf_that_cannot_be_had_gets_one_clear_line(hub, quants, monkeypatch, model, offline, said):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(StartupError, match=said):
        Checkpoint.open(model)


def test_another_tokenizer_comes_without_its_weights(hub, tmp_path):
    file = write_gguf(tmp_path / "local", keys={"tokenizer.ggml.model": "none"})
    assert Checkpoint.open(str(file), tokenizer="maker/open").tokenizer.chat_template
    assert "model.safetensors" not in downloaded(hub)
    hub.requests.clear()
    assert Checkpoint.open(str(file), tokenizer="maker/open").token_limit == 268
    assert hub.requests == []
