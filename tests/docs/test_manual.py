"""The manual's examples print what it says they print, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.process import PATIENCE, serve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = r"```{}\n((?:(?!```).*\n)*)```\n"
EXAMPLE = re.compile(BLOCK.format("(bash|python)") + r"\n" + BLOCK.format("text"))
DECIMAL = re.compile(r"-?\d+\.\d+")
VARYING = re.compile(rf'{DECIMAL.pattern}|(?<="cached_tokens":)\d+|(?<="fp_)\w+|\s')


def assert_prints(language, code, shown):
    runner = {"bash": "sh", "python": sys.executable}[language]
    printed = subprocess.check_output([runner, "-c", code], text=True, timeout=PATIENCE)
    assert VARYING.sub("", printed) == VARYING.sub("", shown)
    # On a GPU the last digits differ.
    numbers = [[float(number) for number in DECIMAL.findall(text)] for text in (printed, shown)]
    assert numbers[0] == pytest.approx(numbers[1], abs=2e-3)


def test_the_readmes_examples(server):
    examples = EXAMPLE.findall((ROOT / "README.md").read_text())
    assert {language for language, _, _ in examples} == {"bash", "python"}
    for language, code, shown in examples:
        assert_prints(language, code.replace("http://127.0.0.1:8000", server.url), shown)


def test_the_classification_recipe(server):
    [(language, code, shown)] = EXAMPLE.findall((ROOT / "docs/scoring.md").read_text())
    assert_prints(language, code.replace("http://127.0.0.1:8000", server.url), shown)


@pytest.mark.slow
def test_the_examples_that_pool(tmp_path):
    page = (ROOT / "docs/embeddings.md").read_text()
    for model, (language, code, shown) in zip(
        re.findall(r"trueodds serve (\S+)", page), EXAMPLE.findall(page), strict=True
    ):
        with serve(tmp_path, model) as server:
            assert_prints(language, re.sub(r"http://127.0.0.1:800\d", server.url, code), shown)


def test_the_librarys_examples():
    _, codes, outputs = zip(*EXAMPLE.findall((ROOT / "docs/library.md").read_text()), strict=True)
    assert_prints("python", "".join(codes), "".join(outputs))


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
