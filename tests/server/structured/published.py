"""The chat templates that the trl package ships, each with a small tokenizer."""

import re
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple

from tests.server.structured.vocabulary import ENDINGS, described, small_tokenizer
from trueodds.sampling.grammar import GrammarCompiler
from trueodds.server.structured.templates.renderer import Renderer
from trueodds.server.text.prompts import Prompts

SOURCES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
}
# The markers that the models' own tokenizers hold as tokens.
_MARKER = re.compile(
    r'<\|[\w/"]+\|>|<\|\w+>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_\w+|function_calls)>'
)
_IN_REPLIES = "<|constrain|> <|tool_call|> <|/tool_call|> <|tool_call_start|> <|tool_call_end|> <|call|>"


def tokenizer_for(source, marker_tokens=True):
    tokenizer = small_tokenizer(marker_tokens=False)
    if marker_tokens:
        tokenizer.add_tokens(sorted(set(_MARKER.findall(source + _IN_REPLIES))), special_tokens=True)
    tokenizer.bos_token = "<|turn|>"
    return tokenizer


class Published(NamedTuple):
    tokenizer: object
    prompts: Prompts
    renderer: Renderer
    compiler: GrammarCompiler

    def prompt(self, chat):
        return self.tokenizer.decode(self.renderer.token_ids(chat))


@cache
def published(name, marker_tokens=True):
    tokenizer = tokenizer_for(SOURCES[name], marker_tokens)
    prompts = Prompts(tokenizer, 100_000, SOURCES[name])
    return Published(tokenizer, prompts, Renderer(prompts), GrammarCompiler(*described(tokenizer), ENDINGS))
