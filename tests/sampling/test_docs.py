"""The examples in the docs, run as they are printed."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.sampling.rig import Rig, cpu
from trueodds.engine import SamplingParams
from trueodds.server.pipeline.processors import ProcessorRegistry

DOCS = Path(__file__).parents[2] / "docs"


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]


def test_the_worked_example():
    example = (DOCS / "sampling.md").read_text().partition("## A worked example")[2].partition("\n## ")[0]
    fields = json.loads(block(example, "json"))
    fields["logit_bias"] = {int(token): bias for token, bias in fields["logit_bias"].items()}
    rows = re.findall(r"^\| (After )?`(\w+)` \| (.*) \|$", example, re.MULTILINE)
    assert len(rows) == 9
    logits = np.array([rows[0][2].split("|")], np.float32)
    for after, name, printed in rows:
        used = dict(list(fields.items())[: list(fields).index(name) + 1]) if after else fields
        rig, mode = Rig(cpu(1), 5), "processed_logits" if after else name
        rig.admit(0, output=[0, 0], logprobs=0, logprob_token_ids=range(5), logprobs_mode=mode, **used)
        [sample] = rig.draw(logits, [0], allowed={0: used.get("allowed_token_ids", range(5))})
        assert sample.logprobs.top_logprobs == pytest.approx(np.array(printed.split("|"), float), abs=5e-4), name


def test_the_ten_line_processor(engine, tmp_path):
    page = (DOCS / "processors.md").read_text()
    (tmp_path / "no_echo.py").write_text(block(page, "python"))
    registry = ProcessorRegistry([f"no_echo={tmp_path}/no_echo.py:NoEcho"])
    [asked] = json.loads(re.search("-d '(.*)'", page.partition("no_echo.py:NoEcho")[2])[1])["logits_processors"]
    named = {"max_tokens": 1, "logprobs": 0, "logprob_token_ids": range(5, 11), "logprobs_mode": "processed_logits"}
    params = [SamplingParams(**named), SamplingParams(**named, logits_processors=[registry.factory(**asked)])]
    plain, steered = (each.logprobs[0].top_logprobs for each in engine.generate([[5, 6, 7, 8, 8, 9]] * 2, params))
    assert steered - plain == pytest.approx([0, 0, -5, -5, -5, 0], abs=1e-5)
