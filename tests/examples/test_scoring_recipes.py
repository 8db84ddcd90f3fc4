"""tests/clients/test_lm_eval.py runs the third recipe."""

import json
import math

import pytest

from examples import classify_by_label, teacher_logprobs
from tests.server.asking import choice


@pytest.fixture
def run(server, tmp_path, capsys, monkeypatch):
    def run(example, texts, *arguments, **saving):
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        (path := tmp_path / "texts.txt").write_text("\n".join(texts), **saving)
        example.main([str(path), *arguments, "--url", server.url])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_classifying_by_label(run):
    texts = ["The senate passed the bill after a long debate.", "Simmer the onions in butter, then add the rice."]
    records = run(classify_by_label, texts, "sports", "politics", "science and technology", "cooking")
    assert [record["label"] for record in records] == ["politics", "cooking"]


def test_teacher_logprobs_are_the_odds_of_the_next_token(run, http):
    [record] = run(teacher_logprobs, ["Rivers run downhill"], "--alternatives", "3")
    raw = {"logprobs": 3, "logprobs_mode": "raw_logprobs", "return_tokens_as_token_ids": True}
    [top] = choice(http, prompt=record["token_ids"][:-1], max_tokens=1, temperature=0, **raw)["logprobs"][
        "top_logprobs"
    ]
    assert len(record["top_ids"]) == len(record["token_ids"]) - 1
    assert dict(zip(record["top_ids"][-1], record["top_logprobs"][-1], strict=True)) == {
        int(token.removeprefix("token_id:")): logprob for token, logprob in top.items()
    }
    assert record["rest"][-1] == pytest.approx(1 - sum(map(math.exp, top.values())))


@pytest.mark.parametrize(("example", "arguments"), [(classify_by_label, ["yes", "no"]), (teacher_logprobs, [])])
def test_a_file_is_read_as_it_was_saved(run, capsys, example, arguments):
    texts = ["One\u2028line", "Café"]
    clean = run(example, texts, *arguments, encoding="utf-8")
    assert len(clean) == 2
    assert run(example, texts, *arguments, encoding="utf-8-sig", newline="\r\n") == clean
    with pytest.raises(SystemExit):
        run(example, ["Tea", "Café"], *arguments, encoding="cp1252")
    assert "line 2 of" in capsys.readouterr().err
