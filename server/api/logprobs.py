"""/v1/logprobs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from trueodds.engine import InvalidRequest
from trueodds.engine.offload import give_way, offload
from trueodds.server.api.shared.blame import blaming
from trueodds.server.api.shared.jobs import prompt_of
from trueodds.server.api.shared.joins import TEXT_LABEL_SIZE, Joint, TextJoin, TokenJoin
from trueodds.server.api.shared.odds import LogprobsView
from trueodds.server.api.shared.reply import usage_json
from trueodds.server.encoding import Json, lazily
from trueodds.server.pipeline.budget import paying
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.scorer import Odds, Scorer
from trueodds.server.pipeline.softmax import log_sum, normalised
from trueodds.server.wire.scoring import LogprobsRequest

_CONTEXT_BYTES = 512
_PATH_SIZE = 64  # Reading a path's odds takes as long as so many bytes of a body.
_ENTRIES = "The number of logprob entries, tokens × (alternatives + 1),"
_WHY_NOT_A_SPACE = 'which distorts the odds. Begin the continuations with it, or send "join": "text".'


class _Row(NamedTuple):
    """One context's results."""

    joint: Joint
    odds: list[Odds]
    logprobs: list[float]
    probabilities: list[float]
    total: float

    @classmethod
    def of(cls, joint: Joint, odds: list[Odds]) -> "_Row":
        logprobs = joint.logprobs(odds)
        return cls(joint, odds, logprobs, normalised(logprobs), joint.total(logprobs))


async def logprobs(body: LogprobsRequest, caller: Caller, pipeline: Pipeline) -> Json:
    count, what = len(body.continuations), "The number of continuations"
    what += ", for all the prompts together," * (body.context_count > 1)
    pipeline.config.limits.check("max_continuations", count * body.context_count, what, "continuations")
    alternatives, as_text = pipeline.within_vocabulary(body.top_logprobs or 0), body.join == "text"
    scorer = Scorer(pipeline, alternatives, body.temperature)
    joints: list[Joint] = []
    size = caller.size + count * body.context_count + as_text * (count + body.context_count) * TEXT_LABEL_SIZE
    await paying(caller.hold, size, _add(body, caller, pipeline, scorer, joints))
    odds = await scorer.run(caller, body.cache_salt)

    size = _PATH_SIZE * sum(map(len, odds))
    rows = await offload(size, lambda: list(map(_Row.of, joints, odds)))
    rows, content_free = rows[: body.prompt_count], rows[body.prompt_count :]
    prior, calibrated = await offload(size, _calibrate, rows, content_free or rows) if body.calibration else ([], [])
    view = LogprobsView(pipeline.vocabulary, alternatives, body.return_tokens_as_token_ids)

    def entry(number: int) -> Json:
        prompt, at = divmod(number, count)
        row = rows[prompt]
        return {
            "prompt_index": prompt,
            "index": at,
            "logprob": row.logprobs[at],
            "probability": row.probabilities[at],
            **({"calibrated_probability": calibrated[prompt][at], "prior": prior[at]} if prior else {}),
            "total_probability": row.total,
            **_tokens(body, view, row.joint.own_odds(at, row.odds)),
        }

    longest = await offload(size, lambda: max(len(each) for own in odds for each in own))
    data = lazily(range(len(rows) * count), entry, longest * (alternatives + 1))
    return {"object": "list", **scorer.origin, "data": data, "usage": usage_json(scorer.usage)}


def _add(
    body: LogprobsRequest, caller: Caller, pipeline: Pipeline, scorer: Scorer, joints: list[Joint]
) -> Iterator[int]:
    """For `paying`."""
    join: TokenJoin | TextJoin
    if body.join == "text":
        texts = cast(list[str], body.continuations)
        join = TextJoin(pipeline, texts, "continuations", caller.salt(body.cache_salt), plain=body.prompt is None)
    else:
        join = TokenJoin(pipeline, body.continuations, "continuations", plain=body.prompt is None)
    entries, each = 0, pipeline.within_vocabulary(body.top_logprobs or 0) + 1
    for name, own in body.contexts():
        give_way()
        with blaming(name if name == "calibration" else None, name):
            if not (token_ids := pipeline.token_ids(prompt := prompt_of(own, pipeline))):
                raise InvalidRequest("The prompt is empty: it has no tokens.", "prompt")
            if (trimmed := pipeline.trimmed_from(prompt, token_ids)) and body.join == "text":
                token_ids += pipeline.covers.extend("", trimmed, plain=True)
            context, joint = yield from join.to(token_ids)
            with blaming("continuations"):
                entries += each * sum(len(path.tokens) for path in joint.paths)
                pipeline.config.limits.check("max_logprob_entries", entries, _ENTRIES, None)
                scorer.add(context, joint.paths, joint.tokens)
        if body.join == "tokens" and (pipeline.vocabulary.bytes_of[token_ids[-1]] + trimmed.encode()).endswith(b" "):
            caller.warning = caller.warning or f"{name or 'The prompt'} ends in a space, {_WHY_NOT_A_SPACE}"
        joints.append(joint)
        yield _CONTEXT_BYTES


def _calibrate(rows: Sequence[_Row], baseline: Sequence[_Row]) -> tuple[list[float], list[list[float]]]:
    """Each label's mean share in the `baseline`, and the rows' shares once they are divided by that."""

    def log_shares(row: _Row) -> list[float]:  # As logs, since a share may be too small for a float.
        give_way()
        total = log_sum(row.logprobs)
        return [logprob - total for logprob in row.logprobs]

    prior = list(map(log_sum, zip(*map(log_shares, baseline), strict=True)))
    divided = ([share - by for share, by in zip(log_shares(row), prior, strict=True)] for row in rows)
    return normalised(prior), list(map(normalised, divided))


def _tokens(body: LogprobsRequest, view: LogprobsView, odds: Odds) -> Json:
    token_ids = [each.token_id for each in odds]
    columns = view.completion(token_ids, odds, [])
    shown = ("tokens", "token_logprobs", *(() if body.top_logprobs is None else ("top_logprobs",)))
    greedy = all(each.rank == 1 for each in odds)
    return {**{name: columns[name] for name in shown}, "token_ids": token_ids, "is_greedy": greedy}
