"""Tiny random checkpoints, written without the network."""

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, TokenizersBackend

VOCAB_SIZE = 300
EOS_TOKEN_ID = 2
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
    "pad_token_id": 0,
}
_MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("o", "n"), ("Ġ", "s"), ("e", "s")]


def write_checkpoint(
    folder, family="llama", *, tokenizer=False, chat_template=CHAT_TEMPLATE, dtype=torch.float32, seed=0, **fields
):
    """Writes a model of transformers' `model_type` `family` and returns `folder`. `fields` go into its config.

    The tokenizer is byte-level with 268 ids, so the model's last 32 are padding. "llama" is the quickest to write.
    """
    declared = AutoConfig.for_model(family)
    small = {name: value for name, value in SMALL.items() if name in vars(declared) or name in declared.attribute_map}
    write_model(folder, AutoConfig.for_model(family, **small | fields), dtype=dtype, seed=seed)
    if tokenizer:
        write_tokenizer(folder, chat_template)
    return folder


def write_model(folder, config, *, dtype=torch.float32, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    if config.model_type == "llama":
        config.architectures, config.dtype = ["LlamaForCausalLM"], dtype
        config.save_pretrained(folder)
        tensors = {
            name: random_like(shape, generator, 0.0 if name.endswith("bias") else 1.0).to(dtype)
            for name, shape in _llama_shapes(config).items()
        }
        save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
        return
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(config).from_config(config)
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for parameter in [*model.parameters(), *scalars]:
        parameter.data = random_like(parameter.shape, generator, parameter.data)
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.A_log"):  # Otherwise most heads would forget at once, and hide a lost state.
            parameter.data = torch.linspace(-5, 1, len(parameter))
    model.to(dtype).save_pretrained(folder, **options)


def model_class(config):
    import transformers.models.auto.modeling_auto as auto  # Takes seconds, which a Llama is spared.

    return auto.AutoModelForImageTextToText if hasattr(config, "vision_config") else auto.AutoModelForCausalLM


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    tokenizer = TokenizersBackend(tokenizer_object=backend, eos_token=SPECIAL_TOKENS[EOS_TOKEN_ID])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)


def random_like(shape, generator, neutral):
    """Keeps activations near unit size, so that attention is far from uniform and a wrong position shows.

    A vector lies around `neutral`, which for a norm is 1 in most families and 0 in Gemma.
    """
    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return noise.mul_(1.5 * shape[-1] ** -0.5)
    return 0.2 * noise + neutral


def _llama_shapes(config):
    hidden, mlp = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    matrices = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, shape in matrices.items():
        layer[f"{name}.weight"] = shape
        if config.mlp_bias if name.startswith("mlp") else config.attention_bias:
            layer[f"{name}.bias"] = shape[:1]
    shapes = {"model.embed_tokens.weight": (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = (config.vocab_size, hidden)
    for index in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes
