"""`trueodds compare`: from flags to a report on standard output."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from trueodds.engine import EngineConfig, InvalidRequest, StartupError
from trueodds.server.config import as_flags
from trueodds.server.flags import CompareFlags

logger = logging.getLogger(__name__)

MAX_CHARACTERS = 2**26


def compare(flags: CompareFlags) -> None:
    """Raises StartupError."""
    text = _read_text(flags.text)
    try:
        _compare(flags, text)
    except (StartupError, InvalidRequest) as error:
        raise StartupError(as_flags(str(error)).replace("--max-model-len", "--context")) from error


def _read_text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(MAX_CHARACTERS + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"Cannot read --text {file} as a file in UTF-8: {error}.") from error
    if "\0" in text:
        raise StartupError(f"--text {file} holds NUL characters. Save it as UTF-8.")
    if len(text) > MAX_CHARACTERS:
        raise StartupError(f"--text {file} has over {MAX_CHARACTERS:,} characters. Give a part of it.")
    if not text:
        raise StartupError(f"--text {file} is empty.")
    return text


def _compare(flags: CompareFlags, text: str) -> None:
    from trueodds.engine import Engine  # Late, so that a mistake in the flags is reported at once.
    from trueodds.server.comparison import compare_on, cut_into_windows

    def load(title: str, config: EngineConfig) -> Engine:
        engine = Engine(config)
        plan = dict(engine.plan.summary)
        lines = (f"\n  {as_flags(plan[it])}" for it in ("File", "Weights", "Activations", "Arithmetic") if it in plan)
        logger.info("%s is %s%s", title, config.model, "".join(lines))
        return engine

    both = EngineConfig(
        flags.model_a,
        tokenizer=flags.tokenizer,
        trust_remote_code=flags.trust_remote_code,
        device=flags.device,
        threads=flags.threads,
        max_model_len=flags.context,
        max_num_seqs=1,
        kv_cache_memory=flags.kv_cache_memory,
        speculation=False,
    )
    a = load("A", both)
    own = replace(both, model=flags.model_b, dtype=flags.dtype)
    b = load("B", replace(own, quantization=flags.quantization, arithmetic=flags.arithmetic))
    windows = cut_into_windows(a, b, text, flags.context, flags.max_tokens)
    if not windows.scored:
        raise StartupError(f"--text {flags.text} is too short: it has no token to score.")
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        task = progress.add_task("Scoring tokens", total=windows.scored)
        result = compare_on(a, b, windows, lambda count: progress.advance(task, count))
    report = {
        "Tokens scored": f"{result.tokens:,}, in windows of {flags.context:,}",
        "Perplexity of A": f"{result.perplexity_a:.4f}",
        "Perplexity of B": f"{result.perplexity_b:.4f} ({result.perplexity_b / result.perplexity_a - 1:+.2%})",
        "Mean KL": f"{result.mean_kl:.3g}",
        "99th-percentile KL": f"{result.p99_kl:.3g}",
        "Same top token": f"{result.top_token_agreement:.2%}",
    }
    print(json.dumps(asdict(result)) if flags.json else "\n".join(f"{name:<20}{it}" for name, it in report.items()))
