"""The tokenizer and the chat template are those of the checkpoint's own files."""

import json

import pytest
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from tests.engine.models.driving import serve
from tests.server.asking import MODEL
from tests.server.text.pieces import sentencepiece
from tests.tiny import CHAT_TEMPLATE, write_checkpoint
from trueodds.engine import SamplingParams, StartupError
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


@pytest.mark.parametrize("left", ["nothing", "a stray file", "an empty tokenizer"])
def test_a_model_without_a_vocabulary_takes_ids_and_no_text(tmp_path, left):
    """For the last two, transformers makes a tokenizer of one token, under which all other ids would be padding."""
    (write_checkpoint(tmp_path) / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    if left == "a stray file":
        (tmp_path / "vocab.txt").touch()
    elif left == "an empty tokenizer":
        AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    engine = serve(tmp_path)
    assert engine.generate([[3]], SamplingParams(max_tokens=1, logit_bias={77: 100}))[0].token_ids == [77]
    with pytest.raises(StartupError, match=r"has no tokenizer\. .* EngineConfig\.tokenizer"):
        engine.checkpoint.require_tokenizer()
    with pytest.raises(StartupError, match=r"has no tokenizer.* EngineConfig\.tokenizer"):
        Checkpoint.open(str(tmp_path), tokenizer=str(tmp_path))


@pytest.mark.parametrize(("name", "said"), [("absent", "There is no folder"), ("cut", "is not valid JSON")])
def test_a_bad_replacement_names_its_setting(tmp_path, name, said):
    (write_checkpoint(tmp_path / "cut", tokenizer=True) / "tokenizer.json").write_text('{"cut')
    with pytest.raises(StartupError, match=rf"{said}.* EngineConfig\.tokenizer"):
        Checkpoint.open(str(write_checkpoint(tmp_path / "model")), tokenizer=str(tmp_path / name))
