"""A chat template that calls `strftime_now`."""

import gc
import logging
import time
from datetime import UTC, datetime

import pytest
from fastapi.testclient import TestClient

from tests.server.asking import HI, refusal
from tests.server.text.pieces import sentencepiece
from trueodds.engine import StartupError
from trueodds.server.arguments.command import parse_mapping
from trueodds.server.flags import ServeFlags
from trueodds.server.http.loading import load_app
from trueodds.server.http.metrics import Metrics
from trueodds.server.text.prompts import Conversation, Prompts

TEMPLATE = "{{ strftime_now('%Y-%m-%d %H%z') }}"


@pytest.fixture
def far_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-14")
        time.tzset()
        yield
    time.tzset()


def test_the_time_is_utc_in_any_zone(far_east):
    before, rendered, after = (
        datetime.now(UTC),
        Prompts(sentencepiece(), 100, TEMPLATE).render(Conversation(HI)),
        datetime.now(UTC),
    )
    assert rendered in [f"{moment:%Y-%m-%d %H}+0000" for moment in (before, after)]


@pytest.mark.parametrize(
    "form", ["%d %b %Y", "%B %-d, %Y (%A)", "%%d is %d%%", "%H:%M:%S %Z", "%F %_m %^a", "", "today"]
)
def test_a_pinned_date_is_written_as_strftime_writes_it(far_east, form):
    date = datetime(2024, 3, 5, 6, 7, 8, tzinfo=UTC)
    template = (
        "\n  {% if strftime_now is defined %}{{ strftime_now(form) }}|{{ strftime_now('%s') | int - 8 }}{% endif %}"
    )
    rendered = Prompts(sentencepiece(), 100, template, template_date=date).render(
        Conversation(HI, template_kwargs={"form": form})
    )
    assert rendered == f"\n{date.strftime(form)}|1709618820"


def test_a_syntax_error_keeps_its_line():
    with pytest.raises(StartupError, match="line 2"):
        Prompts(sentencepiece(), 100, TEMPLATE + "\n{% for %}")


def test_only_a_template_that_reads_the_clock_is_warned_of():
    assert not Prompts(sentencepiece(), 100).reads_the_clock
    assert Prompts(sentencepiece(template={"default": "{{ 1 }}", "tool_use": TEMPLATE}), 100).reads_the_clock


def started(folder, **flags):
    """The application as the command loads it."""
    small = {"device": "cpu", "threads": 1, "kv_cache_memory": "8MiB"}
    parsed = parse_mapping(ServeFlags, {"model": folder, "chat_template": TEMPLATE, **small, **flags})
    return load_app(parsed.flags, Metrics("m"))


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "trueodds")
    yield caplog
    gc.unfreeze()  # Loading freezes all that the process holds.


def test_the_plan_warns_of_it(tiny_folder, log):
    started(tiny_folder)
    assert "set --template-date" in log.text


def test_a_flag_pins_the_date_and_a_request_outranks_the_flag(tiny_folder, log):
    def prompt(**template_kwargs):
        tokens = client.post("/tokenize", json={"messages": HI, "chat_template_kwargs": template_kwargs}).json()
        return client.post("/detokenize", json={"tokens": tokens["tokens"]}).json()["prompt"]

    with TestClient(started(tiny_folder, template_date="2020-02-29")) as client:
        assert "--template-date" not in log.text
        assert prompt() == "2020-02-29 00+0000"
        assert prompt(template_date="1999-12-31T23:00+02:00") == "1999-12-31 23+0200"
        for wrong in ("31/12/1999", 1999):
            error = refusal(client, messages=HI, chat_template_kwargs={"template_date": wrong})
            assert (error["param"], "such as 2026-01-31" in error["message"]) == ("chat_template_kwargs", True)
