"""Finds tokens' spellings in a text. The process that tries grammars imports it, so its imports are light."""

import re
from collections.abc import Iterable


def any_of(spellings: Iterable[str]) -> str:
    """A regex with no group, which takes the longest, as a tokenizer does. Without spellings it matches nothing."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
