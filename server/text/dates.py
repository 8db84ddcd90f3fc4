"""The date that a chat template is told. transformers' `strftime_now` gives the local time, and cannot be pinned."""

import string
from datetime import UTC, datetime

# transformers hands a template only plain data, so our `strftime_now` is a macro. It is one line, before the template.
STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{{ '' if loop.first else '%' }}"
    "{% set date = namespace(text=part) %}"
    "{% for code in strftime_codes if code in part %}"
    "{% set date.text = date.text.replace(code, strftime_codes[code]) %}"
    "{% endfor %}{{ date.text }}{% endfor %}{% endmacro %}\n"
)
_CODES = [f"%{padding}{letter}" for padding in ("", *"-_0^#EO") for letter in string.ascii_letters]


def parse_date(text: str) -> datetime:
    """ISO 8601, in UTC unless it states an offset. Raises ValueError."""
    try:
        date = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        raise ValueError(f"{text!r} is not a date such as 2026-01-31 or 2026-01-31T09:00.") from None
    return date.replace(tzinfo=date.tzinfo or UTC)


def strftime_codes(date: datetime) -> dict[str, str]:
    """What the macro reads. libc would take `%s` in the local zone."""
    return {code: date.strftime(code) for code in _CODES} | {"%s": str(int(date.timestamp()))}
