"""`trueodds perplexity`: from flags to a report on standard output."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from itertools import tee
from typing import TYPE_CHECKING

from pydantic_core import to_json

from trueodds.engine import InvalidRequest, StartupError
from trueodds.server.cli.console import log_formats
from trueodds.server.cli.documents import read_documents, read_text
from trueodds.server.cli.progress import show_progress
from trueodds.server.config import as_flags
from trueodds.server.deferred_imports import defer_transformers
from trueodds.server.encoding import Json
from trueodds.server.flags import DEFAULT_WINDOW, PerplexityFlags
from trueodds.server.lines import rereadable

if TYPE_CHECKING:
    from trueodds.server.perplexity import Likelihood

logger = logging.getLogger(__name__)

_JSONL = (".jsonl", ".ndjson")


def perplexity(flags: PerplexityFlags) -> None:
    """Raises StartupError."""
    name = str(flags.file)
    if flags.text_field is None and flags.file.suffix.lower() not in _JSONL:
        text = read_text(flags.file, name)
        if re.match(r'[\s\[]*\{\s*"', text):
            logger.warning("%s is scored as plain text. If it is JSONL, give --text-field.", name)
        return _report(flags, lambda: [(1, text)])
    with rereadable(flags.file) as file:
        return _report(flags, partial(read_documents, file, flags.text_field or "text", name))


def _report(flags: PerplexityFlags, documents: Callable[[], Iterable[tuple[int, str]]]) -> None:
    if not sum(len(text) for _, text in documents()):  # It reads them all, so that no model loads in vain.
        raise StartupError(f"{flags.file} has no text.")
    try:
        result = _measure(flags, documents)
    except (StartupError, InvalidRequest) as error:
        raise StartupError(as_flags(str(error)).replace("--max-model-len", "--window")) from error
    if flags.json or flags.per_document:
        return _print_json(result)
    first = f"scored, after {result['bos']}" if result["bos"] else "context only, since there is no BOS"
    report = {
        "Documents": f"{result['documents']:,}",
        "Tokens scored": "{tokens:,}, in windows of {window:,} with a stride of {stride:,}".format(**result),
        "First token": first,
        "Bytes scored": f"{result['bytes']:,}",
        "Perplexity": f"{result['perplexity']:.4f}",
        "Bits per byte": f"{result['bits_per_byte']:.4f}",
    }
    print("\n".join(f"{title:<20}{it}" for title, it in report.items()))


def _measure(flags: PerplexityFlags, documents: Callable[[], Iterable[tuple[int, str]]]) -> Json:
    if not flags.trust_remote_code:
        defer_transformers()
    from trueodds.engine import Engine  # Late, so that a mistake in the flags is reported at once.
    from trueodds.server.perplexity import Cutter, Likelihood, likelihoods

    engine = Engine(flags.engine_config(), progress=logger.info, vet=lambda checkpoint: checkpoint.require_tokenizer())
    log_formats("The model", engine)
    cutter = Cutter(engine, flags.window or min(DEFAULT_WINDOW, engine.plan.max_model_len), flags.stride, flags.bos)
    # Each text is tokenized here, and again when its turn comes: a file's tokens need not fit in memory together.
    if not (tokens := sum(cutter.cut(text)[0].scored for _, text in documents())):
        raise StartupError(f"{flags.file} is too short: it has no token to score.")
    total, count, unscored = Likelihood(), 0, 0
    numbered, texts = tee(documents())
    with show_progress("Scoring tokens", tokens) as advance:
        results = likelihoods(engine, (cutter.cut(text) for _, text in texts), advance)
        for (line, _), own in zip(numbered, results, strict=True):
            total, count, unscored = total + own, count + 1, unscored + (not own.tokens)
            if flags.per_document:
                _print_json({"line": line} | _figures(own))
    if unscored:
        logger.warning("Documents that are too short to have a scored token: %d.", unscored)
    how = {"window": cutter.context, "stride": cutter.stride, "bos": cutter.bos}
    return {"model": flags.model, "fingerprint": engine.fingerprint, "documents": count} | how | _figures(total)


def _figures(own: "Likelihood") -> Json:
    return asdict(own) | {"perplexity": own.perplexity, "bits_per_byte": own.bits_per_byte}


def _print_json(value: Json) -> None:
    print(to_json(value, inf_nan_mode="null").decode(), flush=True)
