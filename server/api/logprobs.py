"""/v1/logprobs."""

from collections.abc import Sequence

from trueodds.engine import InvalidRequest, TokenLogprobs
from trueodds.engine.offload import give_way, offload
from trueodds.server.api.shared.jobs import prompt_of
from trueodds.server.api.shared.labels import blaming, normalised, total_logprob
from trueodds.server.api.shared.odds import LogprobsView
from trueodds.server.api.shared.reply import usage_json
from trueodds.server.encoding import Json, sliced
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.scorer import Scorer
from trueodds.server.wire.scoring import LogprobsRequest


async def logprobs(body: LogprobsRequest, caller: Caller, pipeline: Pipeline) -> Json:
    count = len(body.continuations)
    pipeline.config.limits.check("max_continuations", count, "The number of continuations", "continuations")
    alternatives = pipeline.within_vocabulary(body.top_logprobs or 0)
    scorer = Scorer(pipeline, alternatives, body.temperature)
    await offload(caller.size, _add, pipeline, body, scorer, alternatives)
    [odds] = await scorer.run(caller, body.cache_salt, keep=lambda odds: odds)

    totals = await offload(caller.size, lambda: list(map(total_logprob, odds)))
    probabilities = normalised(totals)
    view = LogprobsView(pipeline.vocabulary, alternatives, body.return_tokens_as_token_ids)

    def entries(indices: Sequence[int]) -> list[Json]:
        return [
            {"index": at, "logprob": totals[at], "probability": probabilities[at], **_tokens(body, view, odds[at])}
            for at in indices
        ]

    data = sliced(range(count), entries, max(map(len, odds)) * (alternatives + 1))
    return {
        "object": "list",
        **scorer.origin,
        "data": data,
        "usage": usage_json(scorer.usage),
    }


def _add(pipeline: Pipeline, body: LogprobsRequest, scorer: Scorer, alternatives: int) -> None:
    if not (context := pipeline.token_ids(prompt_of(body, pipeline))):
        raise InvalidRequest("The prompt is empty: it has no tokens.", "prompt")
    labels: list[list[int]] = []
    entries, what = 0, "The number of logprob entries, tokens × (alternatives + 1),"
    with blaming("continuations"):
        for given in body.continuations:
            give_way()
            label = pipeline.prompts.within_text(given, plain=body.prompt is None) if isinstance(given, str) else given
            if not label:
                raise InvalidRequest(f"continuations[{len(labels)}] is empty: it has no tokens.")
            entries += len(label) * (alternatives + 1)
            pipeline.config.limits.check("max_logprob_entries", entries, what, None)
            pipeline.vocabulary.check_ids(label, f"continuations[{len(labels)}]")
            labels.append(label)
        scorer.add(context, labels)


def _tokens(body: LogprobsRequest, view: LogprobsView, odds: Sequence[TokenLogprobs]) -> Json:
    token_ids = [each.token_id for each in odds]
    columns = view.completion(token_ids, odds, [])
    shown = ("tokens", "token_logprobs", *(() if body.top_logprobs is None else ("top_logprobs",)))
    greedy = all(each.rank == 1 for each in odds)
    return {**{name: columns[name] for name in shown}, "token_ids": token_ids, "is_greedy": greedy}
