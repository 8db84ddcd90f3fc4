import json
import re

import pytest

from examples import offline_batch


def test_each_question_gets_the_answer_that_it_would_get_alone(tiny_folder, tmp_path, capsys):
    def answer(text):
        (tmp_path / "questions.txt").write_text(text, encoding="utf-8")
        offline_batch.main([tiny_folder, str(tmp_path / "questions.txt"), "--max-tokens", "12"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    records = answer("Why is the sea salty?\n\nOù est la gare ?\nHi\n")
    assert [record["question"] for record in records] == ["Why is the sea salty?", "Où est la gare ?", "Hi"]
    assert len({record["answer"] for record in records}) == 3
    assert all(record["logprob"] < 0 and record["finish_reason"] != "error" for record in records)
    assert answer("Où est la gare ?") == records[1:2]
    assert answer("\ufeffWhy is the sea salty?\r\n\r\nOù est la gare ?\r\nHi") == records
    assert [record["question"] for record in answer("a\u2028b\x85c\x0cd\n")] == ["a\u2028b\x85c\x0cd"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("Hi\r\n\r\nÉté".encode("cp1252"), "line 3 of .* is not UTF-8"),
        ("Hi".encode("utf-16"), "line 1 of .* is not UTF-8"),
        (b"Hi\n\n" + b"x" * 600, "line 3 of .* is too long"),
    ],
)
def test_a_bad_line_is_named(tiny_folder, tmp_path, capsys, saved, cause):
    (tmp_path / "questions.txt").write_bytes(saved)
    with pytest.raises(SystemExit):
        offline_batch.main([tiny_folder, str(tmp_path / "questions.txt")])
    assert re.search(cause, capsys.readouterr().err)
