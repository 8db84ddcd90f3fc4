"""Turns results into Markdown and a chart, and puts them into the docs."""

import math
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parent.parent / "docs/performance.md"
_LEAST_KL = 1e-7  # The chart's left edge.


class Standings(NamedTuple):
    rates: dict[str, dict[str, float]]  # By workload, then by contender.
    kl: dict[str, float]  # By contender.


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def figure(value: float | None) -> str:
    return "–" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def write_section(name: str, text: str) -> None:
    """Replaces what stands between the page's two marks for `name`."""
    marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    page, found = marked.subn(lambda _: f"{text}\n", PAGE.read_text())
    if found != 1:
        raise RuntimeError(f"{PAGE} has {found} places for {name}.")
    PAGE.write_text(page)


def write_chart(name: str, standings: Standings) -> None:
    """A panel for each of three workloads: speed against KL, with a numbered dot for each contender."""
    names, shapes = list(standings.kl), []
    for panel, title in enumerate(("solo", "batch", "prefill")):
        left, rates = 50 + 270 * panel, standings.rates[title]
        top = max(rates.values())
        shapes += [
            _text(left, 22, f"{title}, tokens/s", 'font-weight="bold"'),
            f'<path d="M{left} 32V250H{left + 215}" fill="none" stroke="#78716c"/>',
            _text(left - 5, 54, figure(top), 'text-anchor="end"'),
            _text(left - 5, 254, "0", 'text-anchor="end"'),
            _text(left + 107, 284, "mean KL from fp32, nats", 'text-anchor="middle"'),
        ]
        for power, label in ((_LEAST_KL, "≤1e-7"), (1e-5, "1e-5"), (1e-3, "1e-3"), (1e-1, "0.1")):
            shapes.append(_text(left + _across(power), 266, label, 'text-anchor="middle"'))
        for number, own in reversed(list(enumerate(names, start=1))):
            shapes.append(_dot(left + _across(standings.kl[own]), round(250 - 200 * rates[own] / top), number, own))
    for index, own in enumerate(names):
        x, y = 50 + 160 * (index % 5), 312 + 22 * (index // 5)
        shapes += [_dot(x, y, index + 1, own), _text(x + 13, y + 4, own)]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="830" height="{y + 20}" font-family="sans-serif" font-size="12"'
    paper = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
    chart = PAGE.with_name("images") / f"{name}.svg"
    chart.write_text("\n".join([f'<svg {frame} fill="#1c1917">', paper, *shapes, "</svg>\n"]))


def _across(kl: float) -> int:
    return round(15 + 32 * math.log10(max(kl, _LEAST_KL) / _LEAST_KL))


def _text(x: int, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'


def _dot(x: int, y: int, number: int, name: str) -> str:
    colour = "#0f766e" if name.startswith("trueodds") else "#78716c"
    digits = _text(x, y + 4, str(number), 'text-anchor="middle" font-size="10" fill="#fff"')
    return f'<circle cx="{x}" cy="{y}" r="8" fill="{colour}" stroke="#fff"/>{digits}'


def medians(rounds: int) -> str:
    return f"Medians of {rounds} rounds." if rounds > 1 else "One round."
