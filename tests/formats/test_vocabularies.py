"""A GGUF file's tokenizer against the one that it was made from."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from huggingface_hub import snapshot_download

from benchmarks import llama_tools
from benchmarks.llama_tools import SOURCE, TOOLS
from tests.server.asking import MODEL
from tests.tiny import write_checkpoint
from trueodds.engine import StartupError
from trueodds.engine.checkpoint.gguf.header import Header
from trueodds.engine.checkpoint.gguf.tokenizer import Vocabulary
from trueodds.engine.checkpoint.settings import read_config
from trueodds.engine.checkpoint.tokenizer import read_tokenizer
from trueodds.server.text.vocabulary import Vocabulary as Spellings


def published(name, **keys):
    """`keys` are functions of the tokenizer's own."""
    header = Header.read(SOURCE / f"models/ggml-vocab-{name}.gguf")
    for key, change in keys.items():
        header.metadata[f"tokenizer.ggml.{key}"] = change(header.metadata[f"tokenizer.ggml.{key}"])
    return Vocabulary(header)


def llama_cpp_s_texts(name="gpt-2"):
    texts, mark = (SOURCE / f"models/ggml-vocab-{name}.gguf.inp").read_bytes().decode(), "\n__ggml_vocab_test__\n"
    return texts.removesuffix(mark).split(mark)


@pytest.mark.parametrize(
    ("name", "opening", "endings"),
    [
        ("llama-spm", [1], {"</s>"}),
        ("phi-3", [1], {"<|endoftext|>", "<|end|>"}),
        ("gemma-4", [2], {"<eos>", "<turn|>", "<|tool_response>"}),
        ("llama-bpe", [128000], {"<|end_of_text|>", "<|eot_id|>"}),
        ("qwen2", [], {"<|endoftext|>", "<|im_end|>"}),
        ("qwen35", [], {"<|endoftext|>", "<|im_end|>"}),
        ("gpt-2", [], {"<|endoftext|>"}),
        ("refact", [], {"<|endoftext|>"}),
        ("starcoder", [], {"<|endoftext|>"}),
    ],
)
def test_a_real_vocabulary_gives_the_ids_that_llama_cpp_recorded_from_the_original(name, opening, endings):
    vocabulary, lines = published(name), (SOURCE / f"models/ggml-vocab-{name}.gguf.out").read_text().splitlines()
    tokenizer, texts = vocabulary.tokenizer(), llama_cpp_s_texts(name)
    spellings = Spellings(tokenizer.backend_tokenizer, 0)
    assert len(texts) > 40
    if name == "qwen35":  # These ids were recorded without the NFC that transformers' Qwen3_5Tokenizer applies.
        assert tokenizer.encode("e\u0301") == tokenizer.encode("é")
        tokenizer.backend_tokenizer.normalizer = None
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == list(map(int, line.split())), text
        assert spellings.decode(ids) == text
    assert tokenizer.encode("") == opening
    assert set(tokenizer.convert_ids_to_tokens(list(vocabulary.eos_token_ids()))) == endings


@pytest.mark.parametrize(("name", "words"), [("falcon", "pre-tokenizer 'falcon'"), ("bert-bge", "tokenizer 'bert'")])
def test_another_is_refused_by_name(name, words):
    with pytest.raises(StartupError, match=words):
        published(name).tokenizer()


def test_llama_3_s_vocabulary_keeps_its_whole_words_under_smollm3_s_name():
    text = "Tôi làm việc ở Việt Nam nhiều năm"
    assert len(published("llama-bpe", pre=lambda _: "smaug-bpe").tokenizer().encode(text)) == 8


def test_an_early_gemma_4_file_gets_its_bos_and_its_turns():
    vocabulary = published("gemma-4", add_bos_token=lambda _: False, token_type=lambda kinds: [1] * len(kinds))
    assert vocabulary.tokenizer().tokenize("<|turn>Hi<turn|>", add_special_tokens=True) == [
        "<bos>",
        "<|turn>",
        "Hi",
        "<turn|>",
    ]


def test_mistral_adds_no_space_after_its_special_tokens():
    marked = published("llama-spm", tokens=lambda own: [*own, "[INST]"], token_type=lambda own: [*own, 3])
    assert marked.tokenizer().tokenize("So[INST] Hi") == ["▁So", "[INST]", "▁Hi"]


def converted(folder, tmp_path):
    script, file = SOURCE / "convert_hf_to_gguf.py", tmp_path / "vocabulary.gguf"
    llama_tools.run(sys.executable, script, folder, "--vocab-only", "--outfile", file)
    return Vocabulary(Header.read(file)).tokenizer()


TEXTS = [topics["specialnames"], "a  1\n\n 23 <|im_start|>user\ncafé<|im_end|>  <|end_of_text|>x <table>\n\n\nb   c"]


@pytest.mark.parametrize("model", [MODEL, "ibm-granite/granite-4.0-350m"])
def test_a_byte_level_vocabulary_equals_its_original(model, tmp_path):
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "merges.txt", "*.jinja"], ignore_patterns="*/*"))
    own, original = converted(folder, tmp_path), read_tokenizer(folder, read_config(folder, False), False)
    for text in [*TEXTS, *llama_cpp_s_texts()]:
        assert own.encode(text) == original.encode(text), text[:50]
    chat = [{"role": "user", "content": "Hi"}]
    assert own.apply_chat_template(chat)["input_ids"] == original.apply_chat_template(chat)["input_ids"]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_sentencepiece_vocabulary_equals_its_original(family, tmp_path, monkeypatch):
    """Trained as each family's was. Gemma's has runs of whitespace and tags as symbols, and adds no first space."""
    monkeypatch.syspath_prepend(TOOLS / "packages")
    import sentencepiece

    symbols = ["▁▁", "▁▁▁", "\n", "\n\n", "<table>"] if family == "gemma2" else []
    with (folder := write_checkpoint(tmp_path / "model", family, vocab_size=2000) / "tokenizer.model").open(
        "wb"
    ) as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter("\n".join(topics.values()).splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=2000,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=not symbols,
            add_dummy_prefix=not symbols,
            user_defined_symbols=symbols,
            minloglevel=2,
        )
    original = sentencepiece.SentencePieceProcessor(str(folder))
    added = {original.piece_to_id(symbol): {"content": symbol, "special": False} for symbol in symbols}
    folder.with_name("tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    own = converted(folder.parent, tmp_path)
    for text in [*TEXTS, *llama_cpp_s_texts()]:
        assert own.encode(text, add_special_tokens=False) == original.encode(text), text[:50]
