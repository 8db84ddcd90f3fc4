"""The two ways to join labels to a context: as the token paths to score, and from those the labels' odds."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from trueodds.engine import InvalidRequest
from trueodds.engine.offload import give_way
from trueodds.sampling.prefixes import common_length, outermost
from trueodds.server.api.shared.blame import blaming
from trueodds.server.api.shared.odds import finite
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.scorer import Odds, Path
from trueodds.server.pipeline.softmax import log_sum
from trueodds.server.text.covers import Cover

# Finding a text's paths takes as long as tokenizing so many bytes.
TEXT_LABEL_SIZE = 8192
_PATH_BYTES, _ID_BYTES = 384, 32


class Label(NamedTuple):
    paths: range  # The first is the tokenizer's own.
    skipped: int = 0  # So many of that one's tokens lie wholly in the prompt.


@dataclass
class Joint:
    """The paths after a context. Contexts that end alike share one."""

    paths: list[Path] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    given: range = range(0)  # The paths of the prompt's own end. Without any, it is certain.
    outermost: list[int] = field(default_factory=list)  # The labels that no other includes.
    tokens: int = 0  # For the usage.

    def logprobs(self, odds: Sequence[Odds]) -> list[float]:
        def of_any(paths: range) -> float:
            give_way()
            return log_sum([_path_logprob(self.paths[at], odds[at]) for at in paths])

        given = of_any(self.given) if self.given else 0.0
        return [min(0.0, of_any(label.paths) - given) for label in self.labels]  # Only rounding could pass 0.

    def total(self, logprobs: Sequence[float]) -> float:
        return min(1.0, math.fsum(math.exp(logprobs[at]) for at in self.outermost))

    def own_odds(self, label: int, odds: Sequence[Odds]) -> Odds:
        paths, skipped = self.labels[label]
        return odds[paths.start][skipped : len(self.paths[paths.start].tokens)]


# It yields the bytes that it keeps, for `paying`, and returns the ids that all the paths follow.
Joining = Generator[int, None, tuple[list[int], Joint]]


class TokenJoin:
    """Each label is tokenized by itself, and is one path. If `plain`, special tokens' spellings in it stay text."""

    def __init__(self, pipeline: Pipeline, labels: Sequence[str | list[int]], param: str, *, plain: bool) -> None:
        self._pipeline, self._labels, self._param, self._plain = pipeline, labels, param, plain
        self._joint = Joint()

    def to(self, context: list[int]) -> Joining:
        if not (joint := self._joint).labels:
            for at, label in enumerate(self._labels):
                give_way()
                with blaming(self._param):
                    ids = (
                        self._pipeline.prompts.within_text(label, plain=self._plain)
                        if isinstance(label, str)
                        else label
                    )
                    if not ids:
                        raise InvalidRequest(f"{self._param}[{at}] is empty: it has no tokens.")
                    self._pipeline.vocabulary.check_ids(ids, f"{self._param}[{at}]")
                joint.paths.append(Path(ids))
                joint.labels.append(Label(range(at, at + 1)))
                joint.tokens += len(ids)
                yield _PATH_BYTES
            joint.outermost = outermost([path.tokens for path in joint.paths])
        return context, joint


class TextJoin:
    """A label's odds are those of the paths that cover prompt and label, over those that cover the prompt."""

    def __init__(self, pipeline: Pipeline, labels: Sequence[str], param: str, salt: str, *, plain: bool) -> None:
        self._pipeline, self._labels, self._param, self._salt = pipeline, labels, param, salt
        self._plain = plain and not pipeline.config.trust_special_tokens
        self._joints: dict[tuple[bool | int, ...], tuple[list[int], Joint]] = {}

    def to(self, context: list[int]) -> Joining:
        # A special token is no open end, but a tokenizer may treat what follows it in a way of its own.
        start = min(self._pipeline.covers.open_from(context), len(context) - 1)
        if (key := (start == 0, *context[start:])) not in self._joints:
            self._joints[key] = yield from self._after(context[start:], whole=start == 0)
        trunk, joint = self._joints[key]
        return context[:start] + trunk, joint

    def _after(self, end: list[int], *, whole: bool) -> Joining:
        """For a prompt with this open `end`, which may be the `whole` of it."""
        covers = self._pipeline.covers
        with blaming("prompt"):
            if is_open := covers.is_text(end[-1]):  # Ids that a user gave may not be the tokenizer's own.
                end = covers.extend(_decoded(covers.spell(end)), "", plain=True) or end
            text, given = covers.spell(end), {it.stem: it for it in covers.covers(end, self._salt)}
        # The model gives no odds to a first token, so that is taken as it is.
        fixed = tuple(end[:1]) if whole or not is_open else ()
        labels: list[tuple[list[int], list[Cover]]] = []
        for at, label in enumerate(self._labels):
            with blaming(self._param, f"{self._param}[{at}]"):
                own = self._joined(end, label, fixed, whole=whole)
                found = [it for it in covers.covers(own, self._salt) if it.stem[: len(fixed)] == fixed]
            labels.append((own, found))
            if is_open:  # So that each of its paths begins with one of the prompt's, whatever the search missed.
                given |= {it.stem: it for it in (covers.cover(text, stem) for stem, _ in found)}
            yield sum(_PATH_BYTES + _ID_BYTES * len(it.stem) for it in found)

        given = {stem: it for stem, it in given.items() if stem[: len(fixed)] == fixed}
        trunk = end[: common_length(list(min(given)), list(max(given)))] if given else end
        joint = Joint([_path(it, len(trunk)) for it in given.values()], given=range(len(given)))
        for own, found in labels:
            give_way()
            skipped = covers.count_within(len(text), own) - len(trunk) if is_open else 0
            joint.labels.append(Label(range(len(joint.paths), len(joint.paths) + len(found)), skipped))
            joint.paths += [_path(found[0], len(trunk), own[-1]), *(_path(it, len(trunk)) for it in found[1:])]
        joint.outermost = outermost([covers.spell(own) for own, _ in labels])
        joint.tokens = _distinct_tokens([path.tokens for path in joint.paths])
        return trunk, joint

    def _joined(self, end: list[int], label: str, fixed: tuple[int, ...], *, whole: bool) -> list[int]:
        """The tokenizer's own ids for the two."""
        covers, text = self._pipeline.covers, self._pipeline.covers.spell(end)
        if covers.is_text(end[-1]):
            own = covers.extend(text.decode(), label, plain=self._plain)
        else:
            after = "" if whole else self._pipeline.vocabulary.decode(end)
            own = end + self._pipeline.prompts.within_text(label, plain=self._plain, after=after)
        self._pipeline.prompts.fitting(own, self._param)
        if not (spelled := covers.spell(own)).startswith(text):
            raise InvalidRequest("With it, the tokenizer rewrites the prompt's end, so the text does not go on so.")
        if spelled == text:
            raise InvalidRequest("It is empty: it adds no text.")
        if tuple(own[: len(fixed)]) != fixed:
            raise InvalidRequest("It would change the prompt's first token, which has no odds. Put more text first.")
        return own


def _decoded(end: bytes) -> str:
    try:
        return end.decode()
    except UnicodeDecodeError:
        message = 'The prompt does not end in whole characters, so join "text" has no text to go on from.'
        raise InvalidRequest(message) from None


def _path(cover: Cover, skipped: int, last: int | None = None) -> Path:
    tokens = [*cover.stem[skipped:], cover.endings.item(0) if last is None else last]
    return Path(tokens, cover.endings if len(cover.endings) > 1 else None)


def _path_logprob(path: Path, odds: Odds) -> float:
    logprobs = [finite(each.logprob) for each in odds]
    if path.endings is not None:
        del logprobs[-2]  # The sum includes it.
    return math.fsum(logprobs)


def _distinct_tokens(paths: list[list[int]]) -> int:
    return sum(len(path) - common_length(before, path) for before, path in pairwise([[], *sorted(paths)]))
