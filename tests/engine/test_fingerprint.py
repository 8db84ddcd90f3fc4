"""The fingerprint changes with whatever can change the bits, and with nothing else."""

import json
import shutil

from tests.tiny import write_checkpoint
from trueodds.engine import Engine, EngineConfig
from trueodds.engine import fingerprint as module


def of(folder, **settings):
    return Engine(EngineConfig(str(folder), device="cpu", **settings)).fingerprint


def test_each_format_and_arithmetic_has_its_own(tiny_folder):
    settings = [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"kv_cache_dtype": "float16"}, {"arithmetic": "int8"}]
    settings += [{}, {"quantization": "int8", "kv_cache_dtype": "float16"}]
    assert len({of(tiny_folder, **it) for it in settings}) == len(settings)


def test_a_copy_with_other_threads_and_limits_has_the_same(tiny_folder, tmp_path):
    copy = shutil.copytree(tiny_folder, tmp_path / "copy")
    (copy / "README.md").write_text("Notes.")
    assert of(copy, threads=1, max_model_len=64, speculation=False, arithmetic="fp32") == of(tiny_folder, threads=2)


def test_one_bit_of_a_weight_the_config_and_the_template_each_change_it(tmp_path):
    seen = [of(write_checkpoint(tmp_path, tokenizer=True))]
    weights = bytearray((tmp_path / "model.safetensors").read_bytes())
    weights[-4000] ^= 1
    config = json.loads((tmp_path / "config.json").read_text()) | {"rms_norm_eps": 1e-4}
    edits = {
        "model.safetensors": weights,
        "config.json": json.dumps(config).encode(),
        "chat_template.jinja": b"{{ 1 }}",
    }
    for name, content in edits.items():
        (tmp_path / name).write_bytes(content)
        seen.append(of(tmp_path))
    assert len(set(seen)) == 4


def test_the_code_and_a_library_each_change_it(tiny_folder, tmp_path, monkeypatch):
    seen = [of(tiny_folder)]
    copy = shutil.copytree(module.ops.__path__[0], tmp_path / "ops", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(module.ops, "__file__", str(copy / "__init__.py"))
    assert of(tiny_folder) == seen[0]
    (copy / "cpu/norms.py").write_text("")
    seen.append(of(tiny_folder))
    monkeypatch.setattr(module, "version", lambda name: "0")
    assert len({*seen, of(tiny_folder)}) == 3
