"""The request fields of llama.cpp, Ollama, TGI, SGLang, transformers and older vLLM, and what each means here.

A field with no bearing on the output, such as `keep_alive`, is not listed: it is ignored as any unknown one is.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

Body = Mapping[str, Any]
# From a field's value and the whole body to fields of ours, which are none if the value changes nothing.
Translation = Callable[[Any, Body], Body]

# Objects whose members are read as if they stood in the body itself.
WRAPPERS = ("extra_body", "options", "parameters", "sampling_params", "generation_config")

_TO_THE_CONTEXT_S_END = 2**31 - 1
_FILTERS = "use top_k, top_p, min_p or a logits processor"
_PROCESSOR = "the operator can register transformers' class with --logits-processor, for logits_processors to name"
_NEVER_CUT = "a prompt is never cut; /tokenize counts its tokens"
_CUT_IF_ASKED = "use truncate_prompt_tokens, where -1 is the context"
_FLOAT32 = "an embedding is of little-endian float32"
_TEXT_ONLY = "this server reads only text"
_BEAMS = "there is no beam search; use best_of"
_LAZY = "a grammar holds from the reply's first token; use tools for calls"
_REASONING = "a thought always goes to reasoning_content; /v1/completions returns the text as it is"
_ADAPTERS = "load the adapter with --lora-modules, and give its name as model"
_INTERNALS = "a reply holds only text and logprobs"


class Unhonoured(Exception):
    """The message says what to do here instead."""


@dataclass(frozen=True)
class Default:
    """A value that gives way to the request's own."""

    value: Any


def _same_as(ours: str, *neutral: object) -> Translation:
    return lambda value, body: {} if value in neutral else {ours: value}


def _refused(advice: str, *neutral: object, unless: Callable[[Any, Body], bool] | None = None) -> Translation:
    def translate(value: Any, body: Body) -> Body:
        if value in neutral or (unless is not None and unless(value, body)):
            return {}
        raise Unhonoured(advice)

    return translate


def _setting(value: Any, body: Body) -> Body:
    """For a setting of a sampler that another field turns on. That field's translation reads it."""
    return {}


def _negative(value: Any, body: Body) -> bool:
    return type(value) in (int, float) and value < 0


def _no_penalty(value: Any, body: Body) -> bool:
    off = {"repeat_penalty": 1, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
    return all(body.get(name, neutral) == neutral for name, neutral in off.items())


def _length(value: Any, body: Body) -> Body:
    if value in (-1, -2):
        return {"max_tokens": Default(_TO_THE_CONTEXT_S_END)}
    return {"max_completion_tokens" if "max_completion_tokens" in body else "max_tokens": value}


def _do_sample(value: Any, body: Body) -> Body:
    """Scoring draws nothing, so its temperature stays."""
    return {} if "continuations" in body else _switch({}, {"temperature": 0})(value, body)


def _alternatives(value: Any, body: Body) -> Body:
    return {} if value == 0 else {"top_logprobs": value, "logprobs": Default(True)}


def _switch(on: Body, off: Body) -> Translation:
    def translate(value: Any, body: Body) -> Body:
        if not isinstance(value, bool):
            raise Unhonoured("it takes true or false")
        return on if value else off

    return translate


def _think(value: Any, body: Body) -> Body:
    if isinstance(value, str):
        return {"reasoning_effort": value}
    return _switch(*({"chat_template_kwargs": {"enable_thinking": it}} for it in (True, False)))(value, body)


def _reasoning(value: Any, body: Body) -> Body:
    if isinstance(value, dict):
        given = {name: it for name, it in value.items() if it is not None and (name, it) != ("exclude", False)}
        if given.keys() <= {"effort"}:
            return {"reasoning_effort": given["effort"]} if given else {}
    raise Unhonoured("use reasoning_effort, or enable_thinking in chat_template_kwargs")


def _processor(name: str, strength: str, *settings: str) -> Translation:
    """A built-in processor. Its argument `base` is the field `dry_base`."""

    def translate(value: Any, body: Body) -> Body:
        if value == 0 or _negative(value, body):
            return {}
        args = {strength: value} | {each: body[key] for each in settings if (key := f"{name}_{each}") in body}
        return {"logits_processors": [{"name": name, "args": args}]}

    return translate


def _answer(kind: str) -> Translation:
    """A kind of `structured_outputs`. A client that serves many servers may say the same in `response_format`."""

    def translate(value: Any, body: Body) -> Body:
        if value == "":
            return {}
        if kind == "json" and isinstance(value, str):
            with suppress(ValueError):  # The field of ours names the fault.
                value = from_json(value, allow_inf_nan=False)
        text = body.get("text")
        match text.get("format") if isinstance(text, dict) else body.get("response_format"):
            case {"json_schema": {"schema": schema}} | {"schema": schema} if kind == "json" and schema == value:
                return {}
            case {"type": "json_object" | "json_schema"} if kind == "json_object":
                return {}
            case {"type": "json_object" | "json_schema"}:
                raise Unhonoured("response_format asks for another output; send one of the two")
        return {"structured_outputs": {kind: value}}

    return translate


def _format(value: Any, body: Body) -> Body:
    if value == "json":
        return _answer("json_object")(True, body)
    if value == "" or isinstance(value, dict):
        return _answer("json")(value, body)
    raise Unhonoured('it takes "json" or a JSON Schema, as response_format does')


def _grammar(value: Any, body: Body) -> Body:
    """llama.cpp's is GBNF, and TGI's an object."""
    match value:
        case str():
            return _answer("grammar")(value, body)
        case {"type": "json" | "regex" as kind, "value": inner}:
            return _answer(kind)(inner, body)
        case {"type": "json_schema", "value": {"schema": schema}}:
            return _answer("json")(schema, body)
    raise Unhonoured("use structured_outputs")


def _each(translation: Translation, names: str) -> dict[str, Translation]:
    return dict.fromkeys(names.split(), translation)


FOREIGN_FIELDS: Mapping[str, Translation] = {
    # Other spellings of what is here.
    **_each(_length, "max_new_tokens n_predict num_predict"),
    "min_new_tokens": _same_as("min_tokens", 0),
    **_each(_same_as("n", 1), "n_cmpl num_return_sequences"),
    **_each(_same_as("stop", []), "stop_sequences stop_strings"),
    "no_stop_trim": _same_as("include_stop_str_in_output", False),
    "sampling_seed": _same_as("seed"),
    "repeat_penalty": _same_as("repetition_penalty", 1),
    "do_sample": _do_sample,
    "dry_multiplier": _processor("dry", "multiplier", "base", "allowed_length", "penalty_last_n", "sequence_breakers"),
    "top_n_sigma": _processor("top_n_sigma", "n"),
    "xtc_probability": _processor("xtc", "probability", "threshold"),
    **_each(_alternatives, "n_probs top_n_tokens top_logprobs_num"),
    "return_logprob": _switch({"logprobs": Default(True), "include": Default(["message.output_text.logprobs"])}, {}),
    "token_ids_logprob": _same_as("logprob_token_ids"),
    "post_sampling_probs": _switch({"logprobs_mode": "processed_logprobs"}, {"logprobs_mode": "raw_logprobs"}),
    **_each(_switch({"return_token_ids": True}, {}), "return_tokens return_prompt_token_ids"),
    "return_full_text": _same_as("echo", False),
    "extra_key": _same_as("cache_salt"),
    **_each(_think, "think enable_thinking"),
    "reasoning": _reasoning,
    **_each(_same_as("thinking_token_budget", -1), "reasoning_budget_tokens thinking_budget_tokens"),
    "grammar": _grammar,
    "format": _format,
    **_each(_answer("json"), "json_schema guided_json"),
    **_each(_answer("regex"), "regex guided_regex"),
    **_each(_answer("grammar"), "ebnf guided_grammar"),
    "guided_choice": _answer("choice"),
    # Settings of a sampler, or of a feature, that another field turns on.
    **_each(_setting, "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers xtc_threshold"),
    **_each(_setting, "mirostat_tau mirostat_eta dynatemp_exponent adaptive_decay"),
    **_each(_setting, "early_stopping num_beam_groups diversity_penalty"),
    **_each(_setting, "grammar_triggers n_keep num_keep n_discard custom_params"),
    # What is not here, each with its neutral values.
    **_each(_refused(_FILTERS, 0), "mirostat dynatemp_range penalty_alpha"),
    **_each(_refused(_FILTERS, 1), "tfs_z guidance_scale"),
    "adaptive_target": _refused(_FILTERS, unless=_negative),
    "dola_layers": _refused(_FILTERS),
    "min_keep": _refused("the filters keep at least one token, and no more", 0, 1),
    "samplers": _refused("the stages have one order; logits_processors run in the order given", [], ""),
    "repeat_last_n": _refused("penalties cover the whole sequence; dry has a window", -1, unless=_no_penalty),
    **_each(_refused("penalties cover newlines too", True, unless=_no_penalty), "penalize_nl penalize_newline"),
    **_each(_refused(_PROCESSOR, 1), "typical_p top_h encoder_repetition_penalty"),
    **_each(_refused(_PROCESSOR, 0), "epsilon_cutoff eta_cutoff no_repeat_ngram_size encoder_no_repeat_ngram_size"),
    **_each(_refused(_PROCESSOR), "exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id"),
    **_each(_refused(_PROCESSOR, False), "watermark watermarking_config"),
    "custom_logit_processor": _refused("a request cannot bring code; name a registered one in logits_processors"),
    **_each(_refused("use bad_words or logit_bias", []), "bad_words_ids suppress_tokens begin_suppress_tokens"),
    "sequence_bias": _refused("use logit_bias", [], {}),
    "num_beams": _refused(_BEAMS, 1),
    **_each(_refused("use structured_outputs", []), "constraints force_words_ids"),
    **_each(_refused("use structured_outputs"), "structural_tag guided_whitespace_pattern guided_decoding_backend"),
    "grammar_lazy": _refused(_LAZY, False),
    "preserved_tokens": _refused("use skip_special_tokens", []),
    "max_length": _refused("use max_tokens, which does not count the prompt"),
    "min_length": _refused("use min_tokens, which does not count the prompt", 0),
    **_each(_refused("use max_tokens, or close the connection", 0, -1), "max_time t_max_predict_ms"),
    "eos_token_id": _refused("use stop_token_ids, with ignore_eos to go past the model's own", []),
    **_each(_refused("use stop", 0, [], ""), "stop_regex n_indent"),
    **_each(_refused(_NEVER_CUT, False), "truncate shift"),
    "token_healing": _refused("only completions and chat take it", False),
    **_each(_refused("use a system message", ""), "system tool_prompt guideline"),
    **_each(_refused("use --chat-template, or chat_template_kwargs", ""), "template task generation_prompt"),
    "raw": _refused(
        "/v1/completions applies no template, and chat always does",
        unless=lambda value, body: value == ("prompt" in body),
    ),
    **_each(_refused("send the whole prompt each time", [], {}), "context session_params"),
    **_each(
        _refused("use prompt, on /v1/completions", "", []), "inputs input_ids input_prefix input_suffix input_extra"
    ),
    **_each(_refused(_TEXT_ONLY, []), "images image_data audio_data video_data input_embeds"),
    **_each(_refused(_ADAPTERS, [], ""), "lora lora_path adapter_id"),
    "reasoning_format": _refused(_REASONING, "auto", "deepseek"),
    **_each(_refused(_REASONING, True), "separate_reasoning stream_reasoning"),
    "parse_tool_calls": _refused("calls are always parsed; /v1/completions returns the text as it is", True),
    "response_fields": _refused("a reply always has OpenAI's shape", []),
    **_each(_refused("use logprobs, with logprobs_mode", False), "details output_scores output_logits"),
    "decoder_input_details": _refused("use prompt_logprobs", False),
    "logprob_start_len": _refused("use prompt_logprobs", -1),
    "return_sampling_mask": _refused("use /inference/v1/generate", False),
    **_each(_refused(_INTERNALS, False), "output_attentions output_hidden_states return_hidden_states"),
    **_each(_refused(_INTERNALS, False), "return_routed_experts return_meta_info"),
}
# Of vLLM, Cohere, Jina, Voyage, Ollama and Text Embeddings Inference.
FOREIGN_POOLING_FIELDS: Mapping[str, Translation] = {
    **_each(_same_as("text_1"), "queries data_1"),
    **_each(_same_as("text_2"), "documents items data_2"),
    **_each(_same_as("use_activation"), "activation softmax"),
    "raw_scores": _switch({"use_activation": False}, {}),
    "top_k": _same_as("top_n"),
    "output_dimension": _same_as("dimensions"),
    "normalized": _same_as("normalize"),
    "embedding_type": _same_as("encoding_format"),
    **_each(_refused(_CUT_IF_ASKED, False, "NONE"), "truncate truncation"),
    **_each(_refused(_CUT_IF_ASKED), "max_tokens_per_doc max_tokens_per_query max_chunks_per_doc"),
    "rank_fields": _refused("a document is one text", [], ["text"]),
    **_each(_refused("use prompt_name, or write it into the text", ""), "instruction task"),
    "late_chunking": _refused("each input is read by itself", False),
    **_each(_refused(_FLOAT32, "float32", "float"), "embed_dtype output_dtype"),
    "endianness": _refused(_FLOAT32, "native", "little"),
}
FOREIGN_MESSAGE_FIELDS: Mapping[str, Translation] = {
    "thinking": _same_as("reasoning_content"),
    "tool_name": _same_as("name"),
    "images": _refused(_TEXT_ONLY, []),
}
