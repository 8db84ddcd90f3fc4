"""Runs the parser over a whole reply."""

from trueodds.server.structured.parser import ReplyParser


def read(shape, chunks, cut=False):
    """Returns (reasoning, content, [(name, arguments)])."""
    parser = ReplyParser(shape)
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.feed("", last=True, cut=cut)
    texts, calls = {"reasoning": "", "content": ""}, []
    for part in parts:
        if part.kind == "call":
            calls.append((part.text, ""))
        elif part.kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + part.text)
        else:
            texts[part.kind] += part.text
    return texts["reasoning"], texts["content"], calls
