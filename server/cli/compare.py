"""`trueodds compare`: from flags to a report on standard output."""

import json
from dataclasses import asdict, replace

from trueodds.engine import EngineConfig, InvalidRequest, StartupError
from trueodds.server.cli.console import log_formats
from trueodds.server.cli.documents import read_text
from trueodds.server.cli.progress import show_progress
from trueodds.server.config import as_flags
from trueodds.server.flags import CompareFlags


def compare(flags: CompareFlags) -> None:
    """Raises StartupError."""
    text = read_text(flags.text, f"--text {flags.text}")
    try:
        _compare(flags, text)
    except (StartupError, InvalidRequest) as error:
        raise StartupError(as_flags(str(error)).replace("--max-model-len", "--context")) from error


def _compare(flags: CompareFlags, text: str) -> None:
    from trueodds.engine import Engine  # Late, so that a mistake in the flags is reported at once.
    from trueodds.server.comparison import compare_on, cut_into_windows

    def load(title: str, config: EngineConfig) -> Engine:
        log_formats(title, engine := Engine(config, vet=lambda checkpoint: checkpoint.require_tokenizer()))
        return engine

    both = EngineConfig(
        flags.model_a,
        task="generate",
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
    with show_progress("Scoring tokens", windows.scored) as advance:
        result = compare_on(a, b, windows, advance)
    report = {
        "Tokens scored": f"{result.tokens:,}, in windows of {flags.context:,}",
        "Perplexity of A": f"{result.perplexity_a:.4f}",
        "Perplexity of B": f"{result.perplexity_b:.4f} ({result.perplexity_b / result.perplexity_a - 1:+.2%})",
        "Mean KL": f"{result.mean_kl:.3g}",
        "99th-percentile KL": f"{result.p99_kl:.3g}",
        "Same top token": f"{result.top_token_agreement:.2%}",
    }
    print(json.dumps(asdict(result)) if flags.json else "\n".join(f"{name:<20}{it}" for name, it in report.items()))
