"""Tiny tokenizers with what the real test model lacks: SentencePiece's spaces, byte fallback and an added BOS."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend

SPECIALS = ["<unk>", "<s>", "</s>", "<end>"]
BOS, EOS, END = 1, 2, 3
MERGES = [("▁", "c"), ("a", "t"), ("▁c", "at"), ("▁", "a"), ("▁", "▁")]
PIECES = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acdgot", *map("".join, MERGES)]
TEMPLATE = (
    "{{ bos_token }}{{ greeting }}{{ reasoning_effort }}"
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
)


def sentencepiece(*, legacy=False, template=TEMPLATE):
    """As Llama 2's. The legacy form puts a space after every special token too."""
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    backend = Tokenizer(models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = TokenizersBackend(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    return tokenizer
