"""Backing up to a boundary that no continuation can move."""

import random

import pytest

from tests.server.text.trained import BOS, EOS, KINDS, random_text, trained
from trueodds.server.text.boundary import MAX_BACKED_UP, Boundaries
from trueodds.server.text.vocabulary import Vocabulary


def parts(kind):
    vocabulary = Vocabulary(backend := trained(kind), 0)
    return lambda text: backend.encode(text).ids, vocabulary, Boundaries(vocabulary)


def cut(kind):
    """An encoder, and a function that parts ids into those that are kept and the bytes of the others."""
    encode, vocabulary, boundaries = parts(kind)

    def back_up(ids):
        kept = boundaries.back_up(ids)
        return ids[:kept], b"".join(vocabulary.bytes_of[token_id] for token_id in ids[kept:])

    return encode, back_up


@pytest.mark.parametrize("kind", KINDS)
def test_no_continuation_moves_the_boundary(kind):
    (encode, back_up), rng = cut(kind), random.Random(1)
    backed_up = moved = 0
    for _ in range(400):
        ids = encode(prompt := random_text(rng, 12))
        kept, rest = back_up(ids)
        rest.decode()
        backed_up += len(ids) - len(kept)
        for _ in range(20):
            longer = encode(prompt + (more := random_text(rng, 3)))
            assert longer[: len(kept)] == kept, (prompt, more)
            moved += longer[: len(ids) - 1] != ids[:-1]
    assert moved > 10  # Backing up by one token would not have done.
    assert backed_up < 400 * 3


@pytest.mark.parametrize(
    ("prompt", "rest"),
    [("1: ", " "), ("1: a", " a"), ("1\n\t \n", "\n\t \n"), ("1🦊", ""), ("a</s>", ""), ("</s>a", "a")],
)
def test_it_backs_up_no_further_than_it_must(prompt, rest):
    encode, back_up = cut("gpt2")
    assert back_up(encode(prompt))[1] == rest.encode()


def test_only_a_special_token_is_sure_to_be_kept():
    encode, back_up = cut("sentencepiece")
    assert back_up(encode("a")) == ([BOS], b" a")
    assert back_up(encode("a")[1:]) == ([], b" a")
    assert back_up([]) == ([], b"")


@pytest.mark.parametrize("kind", KINDS)
def test_an_unfinished_character_is_backed_up_over(kind):
    encode, back_up = cut(kind)
    assert back_up(encode("🦊🦊")[:-1]) == (encode("🦊"), "🦊".encode()[:-1])


@pytest.mark.parametrize("kind", KINDS)
def test_the_back_up_is_bounded(kind):
    encode, _, boundaries = parts(kind)
    ids = encode("a" + " " * 1000)
    assert boundaries.back_up(ids) == len(ids) - MAX_BACKED_UP


@pytest.mark.parametrize("prefix", [b"", b" ", b"a", b"ab", b"<", b"\xe4\xb8", b"\xff", b"zz"])
def test_the_tokens_that_start_with_some_bytes(prefix):
    _, vocabulary, boundaries = parts("sentencepiece")
    expected = [at for at, raw in enumerate(vocabulary.bytes_of) if raw.startswith(prefix) and at > EOS]
    assert sorted(boundaries.starting_with(prefix)) == expected
