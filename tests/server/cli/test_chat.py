"""`trueodds chat` against the real model, through pipes and in a terminal."""

import math
import os
import pty
import re
import select
import signal
import socket
import subprocess
from functools import partial

import pytest

from tests.server.asking import choice
from tests.server.http.guarded import KEY, OTHER_KEY
from tests.server.process import COMMAND, PATIENCE, wait_until_idle
from trueodds.server.cli.chat import _Painter

SEA = "Describe the sea."
COLOUR = re.compile(r"\x1b\[[0-9;?]*[a-z]")
SHADED = re.compile(r"\x1b\[48;5;(\d+)m(.*?)\x1b\[0m")


def run(url, *flags, env=None, **more):
    command = [COMMAND, "chat", "--url", url, *map(str, flags)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=os.environ | (env or {}), **more
    )


class Terminal:
    def __init__(self, url, *flags):
        self.end, other = pty.openpty()
        command, env = [COMMAND, "chat", "--url", url, *map(str, flags)], os.environ | {"NO_COLOR": "", "TERM": "dumb"}
        hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
        self.process = subprocess.Popen(
            command, stdin=other, stdout=other, stderr=other, env=env, preexec_fn=hear_ctrl_c
        )
        os.close(other)
        self.greeting = self.until("\n> ")

    def until(self, ending):
        shown = b""
        while not re.search(ending.encode(), shown):
            assert select.select([self.end], [], [], PATIENCE)[0], shown
            shown += os.read(self.end, 4096)
        return shown.decode().replace("\r\n", "\n")

    def enter(self, line, until="\n> "):
        """What is shown between the line's echo and the next prompt."""
        os.write(self.end, f"{line}\n".encode())
        return self.until(until).partition("\n")[2].removesuffix("\n> ")


@pytest.fixture
def terminal(server):
    opened = []
    yield lambda *flags: opened.append(Terminal(server.url, *flags)) or opened[-1]
    for each in opened:
        each.process.kill()
        each.process.wait()
        os.close(each.end)


def test_a_conversation_is_the_api_s_and_is_shaded_by_its_odds(terminal, http):
    fields = {"seed": 1, "max_tokens": 12, "temperature": 0.9}
    chat = terminal("--seed", 1, "--max-tokens", 12, "--temperature", 0.9, "--system-prompt", "Be brief.")
    assert "SmolLM2" in chat.greeting and len({shade for shade, _ in SHADED.findall(chat.greeting)}) == 4
    messages = opening = [{"role": "system", "content": "Be brief."}]
    for said in (SEA, "And the sky?", "/clear", SEA):
        shown = chat.enter(said)
        if said == "/clear":
            messages = opening
            continue
        messages = [*messages, {"role": "user", "content": said}]
        expected = choice(http, messages=messages, logprobs=True, **fields)
        messages.append(expected["message"])
        assert COLOUR.sub("", shown).startswith(expected["message"]["content"])
        assert ("was cut" in shown) == (expected["finish_reason"] == "length")
        doubtful = [it for it in expected["logprobs"]["content"] if math.exp(it["logprob"]) < 0.9]
        shades = SHADED.findall(shown)
        assert [text for _, text in shades] == [it["token"] for it in doubtful] != []
        by_odds = [int(shade) for _, (shade, _) in sorted(zip((it["logprob"] for it in doubtful), shades, strict=True))]
        assert by_odds == sorted(by_odds)
    listed = [float(line.split("%")[0]) for line in COLOUR.sub("", chat.enter("/odds")).splitlines()]
    assert listed == pytest.approx([100 * math.exp(it["logprob"]) for it in expected["logprobs"]["content"]], abs=0.06)
    os.write(chat.end, b"\x04")
    assert chat.process.wait(PATIENCE) == 0


def test_ctrl_c_stops_only_the_reply(terminal, http):
    chat = terminal("--temperature", 0, "--max-tokens", 1000)
    chat.enter("Write a very long story.", until=r"\n.*\w+\W.*\w")
    chat.process.send_signal(signal.SIGINT)
    assert "Stopped." in chat.until("\n> ")
    wait_until_idle(http)
    assert "%" in chat.enter("/odds")


def test_a_refusal_leaves_it_running(terminal):
    chat = terminal("--top-p", 3)
    assert "error: top_p" in chat.enter("Hi")
    assert "/clear" in chat.enter("/help")


def test_a_pipe_gets_plain_text(server, http):
    expected = choice(http, messages=[{"role": "user", "content": SEA}], seed=1, max_tokens=6)["message"]["content"]
    flags = "--seed", 1, "--max-tokens", 6
    assert run(f"{server.url}/v1/", *flags, "-q", SEA).stdout == f"{expected}\n"
    assert run(server.url.removeprefix("http://"), *flags, input=f"{SEA}\n").stdout == f"{expected}\n"
    assert "is empty" in run(server.url, input="").stderr
    strict = {"PYTHONIOENCODING": "utf-8:strict"}
    assert (
        run(f"{server.url}/v1/chat/completions", *flags, input="café", encoding="latin-1", env=strict).returncode == 0
    )


def test_it_says_what_to_do_about_a_key_or_an_absent_server(keyed):
    assert "--api-key" in run(keyed.url, "-q", "Hi").stderr
    assert run(keyed.url, "-q", "Hi", "--max-tokens", 1, env={"TRUEODDS_API_KEY": f"{KEY} {OTHER_KEY}"}).returncode == 0
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        absent = run(f"127.0.0.1:{closed.getsockname()[1]}", "-q", "Hi")
    assert absent.returncode == 1
    assert "trueodds serve MODEL" in absent.stderr


def test_characters_are_whole_and_text_cannot_drive_the_terminal(capsys):
    painter = _Painter()
    for token in (b"\xf0\x9f", b"\x99\x82", b"\x1b]0;title\x07", b"\xc2\x9b", b"a\n\tb", b"\xc3"):
        painter.add(token, 1.0)
    painter.end()
    assert capsys.readouterr().out == "🙂\\x1b]0;title\\x07\\x9ba\n\tb\ufffd\n"
