"""Each takes a process, since this one has all of transformers already."""

import subprocess
import sys

from tests.tiny import write_checkpoint

LOAD = """
import sys
from trueodds.server.flags import ServeFlags
from trueodds.server.http.loading import load_app
from trueodds.server.http.metrics import Metrics
pipeline = load_app(ServeFlags(model=sys.argv[1], device="cpu"), Metrics("model")).state.pipeline
"""


def after_loading(model, code):
    done = subprocess.run([sys.executable, "-c", LOAD + code, model], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.split()


def test_a_tuned_model_starts_without_the_slow_imports_and_they_still_work_afterwards():
    code = """
from transformers.utils.import_utils import _LazyModule
def loaded():
    packages = [isinstance(sys.modules[name], _LazyModule) for name in ("transformers", "transformers.models")]
    print(*packages, "transformers.activations" in sys.modules)
loaded()
import transformers
from transformers.activations import ACT2FN
from transformers.models import LlamaConfig
assert "silu" in ACT2FN and transformers.LlamaConfig is LlamaConfig
assert type(pipeline.prompts.tokenizer) is sys.modules["transformers"].TokenizersBackend
loaded()
"""
    assert after_loading("HuggingFaceTB/SmolLM2-135M-Instruct", code) == ["False"] * 3 + ["True"] * 3


def test_another_model_gets_all_of_transformers(tmp_path):
    folder = write_checkpoint(tmp_path, "olmo2", tokenizer=True)
    assert after_loading(folder, "print(dict(pipeline.plan.summary)['Model path'])")[0] == "general:"
