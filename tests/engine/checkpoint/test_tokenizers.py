"""The tokenizer and the chat template are those of the checkpoint's own files."""

import json

import pytest
from tokenizers import Tokenizer, normalizers

from tests.server.asking import MODEL
from tests.server.text.pieces import sentencepiece
from tests.tiny import CHAT_TEMPLATE, write_checkpoint
from trueodds.engine import StartupError
from trueodds.engine.checkpoint.checkpoint import Checkpoint

TEXT = "a cat The  dog"


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_a_class_that_drops_the_spaces_gives_way_to_the_file(tmp_path, caplog):
    caplog.set_level("INFO")
    sentencepiece().save_pretrained(write_checkpoint(tmp_path))
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    tokenizer = Checkpoint.open(str(tmp_path)).tokenizer
    assert tokenizer.encode(TEXT) == Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    assert tokenizer.decode(tokenizer.encode(TEXT)) == f"<s> {TEXT}"
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("</s>", sentencepiece().chat_template)
    assert "GPT2Tokenizer disagrees with the model's tokenizer.json" in caplog.text


def test_deepseek_s_distilled_llama_keeps_its_spaces(tmp_path):
    """Its file is byte-level, and its class SentencePiece's."""
    edit(write_checkpoint(tmp_path, tokenizer=True) / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer = Checkpoint.open(str(tmp_path)).tokenizer
    assert tokenizer.encode(TEXT) == Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids


def test_a_class_that_leaves_out_a_step_gives_way_too(tmp_path):
    file = write_checkpoint(tmp_path, tokenizer=True) / "tokenizer.json"
    own = Tokenizer.from_file(str(file))
    own.normalizer = normalizers.Lowercase()
    own.save(str(file))
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert Checkpoint.open(str(tmp_path)).tokenizer.encode(TEXT) == own.encode(TEXT).ids


def test_smollm2_cuts_digits_off_before_it_splits_a_run_of_spaces():
    assert Checkpoint.open(MODEL).tokenizer.tokenize("x =   10") == ["x", "Ġ=", "ĠĠĠ", "1", "0"]


@pytest.mark.parametrize(
    ("legacy", "settings"),
    [
        (False, {"tokenizer_class": "LlamaTokenizer"}),
        (True, {"tokenizer_class": "LlamaTokenizer"}),
        (False, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
def test_a_class_that_agrees_is_kept(tmp_path, legacy, settings):
    sentencepiece(legacy=legacy).save_pretrained(write_checkpoint(tmp_path))
    edit(tmp_path / "tokenizer_config.json", **settings)
    assert type(Checkpoint.open(str(tmp_path)).tokenizer).__name__ == "LlamaTokenizer"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_may_be_only_in_chat_template_json(tmp_path, encoding):
    write_checkpoint(tmp_path, tokenizer=True, chat_template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "é"}, ensure_ascii=False), encoding)
    assert Checkpoint.open(str(tmp_path)).tokenizer.chat_template == "é"


def test_the_tokenizer_s_own_template_outranks_that_file(tmp_path):
    (write_checkpoint(tmp_path, tokenizer=True) / "chat_template.json").write_text('{"chat_template": "other"}')
    assert Checkpoint.open(str(tmp_path)).tokenizer.chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("text", ['{"chat_template": "cut', '{"template": "a"}', "[]"])
def test_a_bad_template_file_is_named(tmp_path, text):
    (write_checkpoint(tmp_path, tokenizer=True, chat_template=None) / "chat_template.json").write_text(text)
    with pytest.raises(StartupError, match=r"chat_template\.json"):
        Checkpoint.open(str(tmp_path))
