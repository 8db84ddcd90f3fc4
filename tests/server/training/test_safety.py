import shutil

import pytest

from tests.adapters import write_adapter
from tests.server.training.asking import ADMIN_KEY, KEY, change, load, odds
from trueodds.engine import StartupError
from trueodds.server.cli import check_environment
from trueodds.server.cli.console import warn_if_exposed
from trueodds.server.flags import ClusterFlags, ServeFlags
from trueodds.server.http.guards.keys import ADMIN_PATHS


def test_every_route_that_the_flag_adds_needs_the_admin_key(trained, user, keyed):
    with keyed.client() as plain:
        added = user.get("/openapi.json").json()["paths"].keys() - plain.get("/openapi.json").json()["paths"]
    assert added == set(ADMIN_PATHS)
    with trained.client() as nobody:
        for path in (*added, "/pause%0A", "/%70ause"):
            assert (nobody.post(path).status_code, user.post(path).status_code) == (401, 403), path
    assert user.post("/pause/", follow_redirects=True).status_code in (403, 404)
    assert odds(user) and ADMIN_KEY not in trained.log + user.get("/server_info").text


def test_without_the_flag_the_routes_do_not_exist_and_replies_name_no_version(client):
    for path in ADMIN_PATHS:
        assert "--weights-dir" in change(client, path, 404)["error"]["message"]
    assert "weight_version" not in client.post("/v1/completions", json={"prompt": "Hi"}).text


def test_nothing_is_read_outside_the_folder(admin, folder, tmp_path):
    adapter, model = (
        write_adapter(tmp_path / "adapter", folder / "first"),
        shutil.copytree(folder / "first", tmp_path / "m"),
    )
    (folder / "link").symlink_to(tmp_path)
    ways = [f"{start}/{{}}" for start in (tmp_path, "link", f"../{tmp_path.name}")]
    for path in [way.format("adapter") for way in ways] + [
        linked(folder / "b", adapter, name) for name in ("adapter_config.json", "adapter_model.safetensors")
    ]:
        assert "is not inside" in load(admin, "x", path, status=400)["error"]["message"]
    (indexed := folder / "indexed").mkdir()
    (indexed / "model.safetensors.index.json").write_text(f'{{"weight_map": {{"x": "{model}/model.safetensors"}}}}')
    for path in [
        *(way.format("m") for way in ways),
        indexed,
        *(linked(folder / "first", model, it) for it in ("config.json", "model.safetensors")),
    ]:
        assert "is not inside" in change(admin, "/update_weights", 400, weight_dir=str(path))["error"]["message"]
    (folder / "latest").symlink_to("second")
    change(admin, "/update_weights", weight_dir="latest")


def linked(inside, outside, name):
    """A copy of the folder `inside`, in which one file is a link."""
    copy = shutil.copytree(inside, inside.with_name(f"linked-{name}"))
    (copy / name).unlink()
    (copy / name).symlink_to(outside / name)
    return copy


@pytest.mark.parametrize(
    ("fields", "warned"),
    [
        ({"host": "0.0.0.0", "api_key": [KEY]}, True),
        ({"host": "0.0.0.0", "admin_key": [ADMIN_KEY]}, False),
        ({}, False),
    ],
)
def test_an_open_door_gets_a_loud_warning(fields, warned, tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr("trueodds.server.cli.console.logger.warning", lambda text, *_: lines.append(text))
    warn_if_exposed(ServeFlags(model="m", weights_dir=tmp_path, **fields))
    assert any("NO --admin-key" in line for line in lines) == warned


def test_flags_that_cannot_be_honoured_are_refused(tmp_path):
    with pytest.raises(StartupError, match="A cluster takes no --weights-dir"):
        ClusterFlags(model="m", weights_dir=tmp_path)
    with pytest.raises(StartupError, match="guards only the routes that --weights-dir adds"):
        ServeFlags(model="m", admin_key=[ADMIN_KEY])
    with pytest.raises(StartupError, match="NAME=PATH"):
        ServeFlags(model="m", lora_modules=["folder"])
    with pytest.raises(StartupError, match="TRUEODDS_ADMIN_KEY is empty"):
        check_environment({"TRUEODDS_ADMIN_KEY": ""})
