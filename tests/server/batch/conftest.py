import gc
import logging

import pytest

from tests.server.batch.running import SMALL, results_of, saved
from trueodds.server import loading
from trueodds.server.cli import run_batch as command
from trueodds.server.flags import BatchFlags


@pytest.fixture(scope="session")
def engines():
    return {}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(tiny_folder, tmp_path, out, engines, monkeypatch, caplog):
    """Runs the command in this process, on `lines` or a file's bytes. Returns the results, and notes the status."""
    load = loading._load_engine

    def loaded_once(flags, *others):
        if (config := flags.engine_config()) not in engines or config.enable_lora:
            engines[config] = load(flags, *others)
        engines[config].reset()
        return engines[config]

    def run(lines, **flags):
        (file := tmp_path / "in.jsonl").write_bytes(lines if isinstance(lines, bytes) else saved(lines))
        plain = {"model": tiny_folder, "input_file": file, "output_file": out} | SMALL
        caplog.clear()
        run.status = command.run_batch(BatchFlags(**plain | flags))
        run.summary = next(it.fields for it in caplog.records if "succeeded" in getattr(it, "fields", ()))
        return results_of(flags.get("output_file", out))

    monkeypatch.setattr(loading, "_load_engine", loaded_once)
    monkeypatch.setattr(command, "on_stop_signal", lambda react: None)
    caplog.set_level(logging.INFO, "trueodds")
    yield run
    gc.unfreeze()  # Loading freezes all that the process holds.
