import os

import pytest
import torch

pytest_plugins = ["tests.serving"]

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.tiny import write_checkpoint  # Imports transformers, which most kernel tests do without.

    return str(write_checkpoint(tmp_path_factory.mktemp("llama"), tokenizer=True))


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A tiny model with 4,096 positions, whose tokens are mostly single bytes."""
    from tests.tiny import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("long"), tokenizer=True, max_position_embeddings=4096)


@pytest.fixture(scope="session")
def load(long_model):
    from trueodds.engine import Engine, EngineConfig

    plain = {"device": "cpu", "threads": 1, "speculation": False, "kv_cache_memory": 2**27}
    return lambda **settings: Engine(EngineConfig(str(long_model), **plain | settings))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file runs on one worker, and so do all the files that use one server: each then starts only once."""
    if config.pluginmanager.hasplugin("xdist"):
        groups = {"keyed": "keyed", "trained": "keyed", "server": "server"}  # Some tests compare the first two.
        shared = {item.path: name for fixture, name in groups.items() for item in items if fixture in item.fixturenames}
        for item in items:
            item.add_marker(pytest.mark.xdist_group(shared.get(item.path, str(item.path.relative_to(config.rootpath)))))
