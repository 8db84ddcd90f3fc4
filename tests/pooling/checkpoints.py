"""Tiny random checkpoints that embed or classify, and sentence-transformers' files in their older form."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.tiny import CHAT_TEMPLATE, SMALL, random_like, write_tokenizer

CONTEXT = 96
CLS, PAD, SEP = 0, 1, 2
ENCODERS = {"bert", "roberta", "xlm-roberta", "mpnet", "distilbert", "electra", "modernbert", "bart", "t5"}
WORDS = ["the", "cat", "sat", "on", "mat", "query", "passage"]
_LETTERS = string.ascii_letters + string.digits + string.punctuation


def write(folder, family="bert", head="", *, dtype=torch.float32, template=CHAT_TEMPLATE, **fields):
    """`head` is as in ForMaskedLM. A decoder gets the byte-level tokenizer, which adds nothing to a text."""
    declared = transformers.AutoConfig.for_model(family)
    small = SMALL | {"max_position_embeddings": CONTEXT}
    if family in ENCODERS:
        offset = 2 * family.endswith(("roberta", "mpnet"))
        small |= {"pad_token_id": PAD, "max_position_embeddings": CONTEXT + offset, "hidden_dim": 80}
    known = {name: value for name, value in small.items() if name in vars(declared) or name in declared.attribute_map}
    config = transformers.AutoConfig.for_model(family, **known | fields)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = random_like(parameter.shape, generator, parameter.data)
    model.to(dtype).save_pretrained(folder)
    if family in ENCODERS:
        (word_pieces() if family in ("bert", "electra") else unigram()).save_pretrained(folder)
    else:
        write_tokenizer(folder, template)
    return folder


def word_pieces():
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    backend = Tokenizer(models.WordPiece({token: at for at, token in enumerate(tokens)}))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.BertPreTokenizer()
    backend.decoder, backend.post_processor = (
        decoders.WordPiece(),
        processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0)),
    )
    return _wrapped(backend, tokens[:4], model_input_names=["input_ids", "token_type_ids", "attention_mask"])


def unigram():
    """As XLM-RoBERTa's, whose special tokens are also pieces with the best of scores."""
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(it, 0.0) for it in specials] + [(it, -5.0) for it in ("▁", *_LETTERS, *(f"▁{word}" for word in WORDS))]
    backend = Tokenizer(models.Unigram(pieces, 3))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    frames = {"single": "<s> $A </s>", "pair": "<s> $A </s> </s> $B </s>"}
    backend.post_processor = processors.TemplateProcessing(**frames, special_tokens=[("<s>", CLS), ("</s>", SEP)])
    return _wrapped(backend, specials)


def _wrapped(backend, specials, **options):
    named = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), specials, strict=True))
    return transformers.TokenizersBackend(tokenizer_object=backend, model_max_length=CONTEXT, **named, **options)


def add_modules(folder, *modules, transformer=None, **model):
    """Each of `modules` is a class's name and its config. `model` goes into config_sentence_transformers.json."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for at, (kind, config) in enumerate(modules, 1):
        path = f"{at}_{kind}"
        listed.append({"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
        if kind == "Dense":
            generator, shape = torch.Generator().manual_seed(at), (config["out_features"], config["in_features"])
            shapes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config["bias"] else {})
            tensors = {name: random_like(own, generator, 0.0) for name, own in shapes.items()}
            save_file(tensors, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer or {"do_lower_case": False}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(model))
    return folder


def pooling(mode="mean", **fields):
    return "Pooling", {"word_embedding_dimension": SMALL["hidden_size"], "pooling_mode": mode, **fields}


def dense(inputs, outputs, activation="Tanh", bias=True):
    sizes = {"in_features": inputs, "out_features": outputs, "bias": bias}
    return "Dense", sizes | {"activation_function": f"torch.nn.{activation}"}


NORMALIZE = "Normalize", None
