"""What a reply says of where it came from: the model's name, its fingerprint, and the versions of its weights."""

from collections import Counter
from collections.abc import Sequence

from trueodds.engine import WeightVersion
from trueodds.engine.fingerprint import fingerprint, followed
from trueodds.server.encoding import Json

Versions = Counter[WeightVersion]  # Of one choice, in order: how many tokens in a row each version drew.


class Origin:
    def __init__(self, model: str, first_fingerprint: str, version: WeightVersion, *, live: bool) -> None:
        """`version` is the one served now. Unless the weights are `live` it stays, and replies do not mention it."""
        self.live, self._first = live, first_fingerprint
        self.at_start: Json = {"model": model, "system_fingerprint": followed(first_fingerprint, version)}
        if live:
            self.at_start["weight_version"] = version.number

    def of_reply(self, choices: Sequence[Versions]) -> Json:
        """A reply that several versions made has a fingerprint of its own, since none of them would repeat it."""
        if not self.live:
            return self.at_start
        runs = [[(version.digest, count) for version, count in own.items()] for own in choices]
        *earlier, last = sorted(set().union(*choices))
        named = fingerprint(self._first, runs) if earlier else followed(self._first, last)
        return self.at_start | {"system_fingerprint": named, "weight_version": last.number}

    def of_choice(self, versions: Versions) -> Json:
        runs = [{"version": version.number, "tokens": count} for version, count in versions.items()]
        return {"weight_versions": runs} if self.live else {}

    def of_sole_choice(self, versions: Versions) -> Json:
        """For a reply that has no list of choices."""
        return self.of_reply([versions]) | self.of_choice(versions)
