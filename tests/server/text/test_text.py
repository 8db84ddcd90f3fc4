"""Text to ids and back, beside what transformers does."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.server.asking import MODEL
from tests.server.text.pieces import BOS, PIECES, sentencepiece
from trueodds.engine import InvalidRequest, StartupError, TokenEvent
from trueodds.server import encoding
from trueodds.server.pipeline.records import Piece, TextRules, Transcript
from trueodds.server.text import encoder
from trueodds.server.text.decoder import StopStrings
from trueodds.server.text.prompts import Conversation, Prompts
from trueodds.server.text.vocabulary import Vocabulary

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
WORDS = ["a", " cat", "cat", " ", "  ", "\n", "é", "🦊", "dog", "<", "|>", "."]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "legacy sentencepiece"])
def prompts(request):
    if request.param == "byte-level":
        return Prompts(AutoTokenizer.from_pretrained(MODEL), 100_000)
    return Prompts(sentencepiece(legacy="legacy" in request.param), 100_000)


@pytest.fixture(scope="module")
def vocabulary(prompts):
    return Vocabulary(prompts.backend, len(prompts.tokenizer) + 3)


def transcribe(vocabulary, token_ids, stops=()):
    transcript, pieces = Transcript(vocabulary, TextRules(stops=StopStrings(stops))), []
    for count, token_id in enumerate(token_ids, 1):
        if not transcript.finished:
            reason = "length" if count == len(token_ids) else None
            pieces.append(transcript.add(TokenEvent(0, token_id, finish_reason=reason)))
    return Piece.fold([piece for piece in pieces if piece])


@seeded
@given(text=texts)
def test_prompts_have_the_ids_of_transformers(prompts, text):
    messages = [{"role": "user", "content": text}]
    expected = prompts.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert prompts.chat(Conversation(messages)) == expected
    assert prompts.text(text) == prompts.tokenizer.encode(text)
    assert prompts.text(text, add_special_tokens=False) == prompts.tokenizer.encode(text, add_special_tokens=False)


@seeded
@given(text=texts)
def test_tokens_spell_their_text(prompts, vocabulary, text):
    token_ids = prompts.text(text, add_special_tokens=False)
    assert vocabulary.decode(token_ids) == prompts.backend.decode(token_ids)
    if not text.startswith(" "):  # SentencePiece cannot tell that space from its own.
        assert vocabulary.offsets(token_ids) == prompts.offsets(text, token_ids)
    # In a reply, no space is added and none is lost.
    assert transcribe(vocabulary, prompts.within_text(text)).text == text


@seeded
@given(seed=st.integers())
def test_any_tokens_stream_to_the_text_of_their_bytes(vocabulary, seed):
    token_ids = random.Random(seed).choices(range(270), k=12)
    whole = transcribe(vocabulary, token_ids)
    assert whole.text == b"".join(vocabulary.bytes_of[token] for token in token_ids).decode(errors="replace")
    assert [token.token_id for token in whole.tokens] == token_ids


@seeded
@given(text=texts, stops=st.lists(st.sampled_from(["at", "t c", "🦊", " cat cat", "a\n", "cat."]), max_size=3))
def test_a_reply_ends_before_a_stop_string(prompts, vocabulary, text, stops):
    whole = transcribe(vocabulary, prompts.within_text(text), stops)
    assert (whole.finish_reason == "stop") == any(stop in text for stop in stops)
    assert text.startswith(whole.text + whole.stop_reason) if whole.stop_reason else whole.text == text
    assert not any(stop in whole.text for stop in stops)
    assert all(token.offset <= len(whole.text) for token in whole.tokens)


def test_no_two_ids_have_one_spelling(vocabulary):
    assert len(set(vocabulary.spellings)) == len(vocabulary.spellings)
    assert (vocabulary.bytes_of[-1], vocabulary.spellings[-1]) == (b"", f"token_id:{len(vocabulary.bytes_of) - 1}")


@seeded
@given(before=texts, after=texts)
def test_a_spelling_in_a_message_stays_text(prompts, vocabulary, before, after):
    def specials(token_ids):
        return [token for token in token_ids if token in vocabulary.special_ids]

    spelling = prompts.tokenizer.eos_token
    token_ids = prompts.chat(Conversation([{"role": "user", "content": before + spelling + after}]))
    harmless = prompts.chat(Conversation([{"role": "user", "content": f"{before}HERE{after}"}]))
    assert specials(token_ids) == specials(harmless)
    assert vocabulary.decode(token_ids) == vocabulary.decode(harmless).replace("HERE", spelling)


@pytest.mark.parametrize("padding", ["", " "])
def test_a_spelling_split_between_two_strings_stays_text(prompts, vocabulary, padding):
    joining = Prompts(prompts.tokenizer, 100, "{% for message in messages %}{{ message.content | trim }}{% endfor %}")
    spelling = prompts.tokenizer.eos_token
    for cut in range(1, len(spelling)):
        halves = [f"a{spelling[:cut]}{padding}", f"{padding}{spelling[cut:]}a"]
        token_ids = joining.chat(Conversation([{"role": "user", "content": half} for half in halves]))
        assert vocabulary.special_ids.isdisjoint(token_ids)
        assert vocabulary.decode(token_ids) == f"a{spelling}a"


def test_half_a_spelling_alone_changes_no_id(prompts):
    spelling = prompts.tokenizer.eos_token
    messages = [{"role": "user", "content": f"{spelling[1:]} cat {spelling[:-1]}"}]
    expected = prompts.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert prompts.chat(Conversation(messages)) == expected


def test_spellings_are_tokens_if_the_operator_trusts_them():
    tokenizer, messages = sentencepiece(), [{"role": "user", "content": "a</s>"}]
    trusting = Prompts(tokenizer, 100, trust_special_tokens=True)
    assert trusting.chat(Conversation(messages)) == tokenizer.apply_chat_template(messages, return_dict=False)
    assert trusting.chat(Conversation(messages)) != Prompts(tokenizer, 100).chat(Conversation(messages))


def test_a_long_text_is_tokenized_in_parts_to_the_same_ids(prompts, monkeypatch):
    monkeypatch.setattr(encoder, "PART_LENGTH", 512)
    text = "".join(random.Random(0).choices(WORDS, k=5000))
    assert prompts.text(text) == prompts.tokenizer.encode(text)
    assert 100 < len(encoder.encode(prompts.backend, text, stop_after=100)) < 1500


def test_there_is_never_a_second_beginning_of_sequence():
    prompts = Prompts(sentencepiece(), 100)
    for token_ids in (
        prompts.text("<s>a"),
        prompts.chat(Conversation([{"role": "user", "content": "a"}], add_special_tokens=True)),
    ):
        assert (token_ids[0], token_ids.count(BOS)) == (BOS, 1)


def test_logits_may_be_fewer_than_tokens():
    vocabulary = Vocabulary(Prompts(sentencepiece(), 100).backend, 100)
    assert vocabulary.bytes_of[PIECES.index("▁cat")] == b" cat"


def test_the_operator_can_supply_a_template():
    bare, messages = sentencepiece(template=None), [{"role": "user", "content": "cat"}]
    with pytest.raises(InvalidRequest, match="/v1/completions, or start the server with --chat-template"):
        Prompts(bare, 100).chat(Conversation(messages))
    assert Prompts(bare, 100, "{{ messages[0].content }}").chat(Conversation(messages)) == [PIECES.index("▁cat")]
    with pytest.raises(StartupError, match="not valid Jinja"):
        Prompts(bare, 100, "{% for %}")


@pytest.mark.parametrize(
    "template",
    [
        "{% for it in messages %}{% for part in it.content %}{{ part.text }}{% endfor %}{% endfor %}",
        "{% for it in messages %}{{ '' + it.content[0].text }}{% endfor %}",
    ],
)
def test_a_template_that_takes_only_parts_loses_no_text(template):
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": " cat"}]
    assert Prompts(sentencepiece(template=template), 100).render(Conversation(messages)) == "a cat"


@pytest.mark.parametrize("count", [0, 4, 5, 13])
def test_json_in_slices_is_the_json_of_the_whole(monkeypatch, count):
    monkeypatch.setattr(encoding, "SLICE_ENTRIES", 4)

    def table(size):
        return encoding.sliced(range(size), lambda part: {str(key): key / 3 for key in part})

    encoded = b"".join(encoding.encode_json({"rows": encoding.lazily(range(count), table), "more": table(count)}))
    tables = [{str(key): key / 3 for key in range(size)} for size in range(count + 1)]
    assert json.loads(encoded) == {"rows": tables[:-1], "more": tables[-1]}
