"""The manual's examples print what it says they print, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.process import PATIENCE, serve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = r"```{}\n((?:(?!```).*\n)*)```\n"
EXAMPLE = re.compile(BLOCK.format("(sh|bash|python)") + rf"(?:\n{BLOCK.format('text')})?")
DECIMAL = re.compile(r"-?\d+\.\d+")
VARYING = re.compile(rf'{DECIMAL.pattern}|(?<="cached_tokens":)\d+|(?<="fp_)\w+|\s')
ADDRESS = "http://127.0.0.1:8000"
# These examples call a server that their page starts with another model, or with a processor of its own.
OTHER_SERVER = re.compile(r"all-MiniLM|no_echo")
ANTHROPIC, CLIENTS = "from anthropic", ROOT / ".venv-clients/bin/python"  # Only that environment has the SDK.
SHOW_HEADERS = 'curl() { command curl --silent --dump-header /dev/stderr "$@"; }\n'


def examples_of(page):
    """Each one's language, its code, and the output that the page shows or else ""."""
    return EXAMPLE.findall((ROOT / page).read_text())


def assert_works(language, code, shown):
    if language != "python":
        command = ["bash", "-eo", "pipefail", "-c", SHOW_HEADERS + code]
    elif ANTHROPIC not in code:
        command = [sys.executable, "-c", code]
    elif CLIENTS.exists():
        command = [CLIENTS, "-c", code]
    else:
        pytest.skip("It needs Anthropic's SDK, which `make test-clients` installs.")
    direct = os.environ | {"no_proxy": "127.0.0.1"}
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=direct, check=False)
    assert run.returncode == 0, run.stderr
    if language != "python":
        assert set(re.findall(r"^HTTP/\S+ (\d)", run.stderr, re.MULTILINE)) == {"2"}, run.stdout
        assert "x-trueodds-ignored-fields" not in run.stderr
    if shown:
        assert VARYING.sub("", run.stdout) == VARYING.sub("", shown)
        # On a GPU the last digits differ.
        numbers = [[float(number) for number in DECIMAL.findall(text)] for text in (run.stdout, shown)]
        assert numbers[0] == pytest.approx(numbers[1], abs=2e-3)


SERVED = [
    pytest.param(language, code, shown, id=f"{page.name}-{number}", marks=[pytest.mark.slow] * (ANTHROPIC in code))
    for page in PAGES
    for number, (language, code, shown) in enumerate(examples_of(page), start=1)
    if ADDRESS in code and (language == "python" or code.startswith("curl")) and not OTHER_SERVER.search(code)
]


@pytest.mark.parametrize(("language", "code", "shown"), SERVED)
def test_an_example_that_needs_only_a_server(server, language, code, shown):
    assert_works(language, code.replace(ADDRESS, server.url), shown)


def test_the_readmes_examples_are_among_those_with_their_output():
    assert len([it for it in SERVED if it.id.startswith("README") and it.values[2]]) >= 2


@pytest.mark.parametrize(
    ("body", "shown"), [('"temprature": 0', ""), ('"temperature": 9', ""), ('"temperature": 0', "Another reply")]
)
def test_a_wrong_example_fails(server, body, shown):
    code = f"""curl {server.url}/v1/completions -d '{{"prompt": "Hi", "max_tokens": 1, {body}}}' | cat"""
    with pytest.raises(AssertionError):
        assert_works("sh", code, shown)


@pytest.mark.slow
def test_the_examples_that_pool(tmp_path):
    models = re.findall(r"trueodds serve (\S+/\S+)", (ROOT / "docs/embeddings.md").read_text())
    with_output = [example for example in examples_of("docs/embeddings.md") if example[2]]
    for model, (language, code, shown) in zip(models, with_output, strict=True):
        with serve(tmp_path, model) as server:
            assert_works(language, re.sub(r"http://127.0.0.1:800\d", server.url, code), shown)


def test_the_librarys_examples():
    _, codes, outputs = zip(*examples_of("docs/library.md"), strict=True)
    assert_works("python", "".join(codes), "".join(outputs))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(BLOCK.format(r"\w*"), "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
