"""Each kind of model against sentence-transformers, or against transformers for a head; alone and in a crowd."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.engine.models.driving import edit_json
from tests.pooling.asking import TEXTS, assert_near, assert_same, column, embed, logits, post, refusal, scores, serving
from tests.pooling.checkpoints import CLS, NORMALIZE, PAD, SEP, add_modules, dense, pooling, write
from tests.pooling.conftest import PROMPTS
from trueodds.engine.models.tuned.families import FAMILIES

TUNED, WHOLE = "tuned", "one sequence at a time"
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
QUERY, CLASSIFIER = "the cat?", "ForSequenceClassification"
SMALL_STEPS = {"max_num_batched_tokens": 19, "max_num_seqs": 3}  # A decoder's texts are then cut into chunks.
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "eos_token_id": SEP}


def peer(folder, kind=SentenceTransformer):
    model = kind(str(folder), device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32})
    model.tokenizer.pad_token = model.tokenizer.pad_token or "<|endoftext|>"
    return model


def assert_embeds_alike(client, folder):
    together = embed(client)
    assert_near(together, peer(folder).encode(TEXTS))
    assert_same([embed(client, [text], cache_salt=text)[0] for text in TEXTS], together)


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.encoder])
def test_a_tuned_encoder_with_no_files_of_its_own_takes_the_mean(family, tmp_path):
    with serving(write(tmp_path, family, "ForMaskedLM")) as client:
        assert (client.path, client.engine.task) == (TUNED, "embed")
        assert "does not say how to pool" in dict(client.engine.plan.summary)["Warning"]
        assert_embeds_alike(client, tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "modules", "path"),
    [
        ("bert", {}, [pooling("cls"), NORMALIZE], TUNED),
        ("bert", {"dtype": torch.bfloat16, "hidden_act": "gelu_new"}, [pooling(MODES[::-1])], TUNED),
        ("xlm-roberta", {}, [pooling(), dense(64, 40), dense(40, 9, "Identity", bias=False), NORMALIZE], TUNED),
        ("qwen3", {}, [pooling("lasttoken"), NORMALIZE], TUNED),
        ("llama", {}, [pooling(MODES)], TUNED),
        ("gemma2", {"sliding_window": 8}, [pooling("weightedmean")], TUNED),
        ("granite", {"logits_scaling": 4.0}, [pooling("lasttoken")], TUNED),
        ("bert", {"hidden_act": "relu"}, [pooling("max")], WHOLE),
        ("mpnet", {}, [pooling(), NORMALIZE], WHOLE),
        ("modernbert", {"cls_token_id": CLS, "sep_token_id": SEP, "local_attention": 8}, [pooling("cls")], WHOLE),
        ("t5", {"d_ff": 32}, [pooling(), dense(64, 16, "GELU")], WHOLE),
        ("gemma3_text", {"use_bidirectional_attention": True}, [pooling(), dense(64, 16), NORMALIZE], WHOLE),
    ],
)
def test_an_embedder_follows_its_modules(family, fields, modules, path, tmp_path):
    add_modules(write(tmp_path, family, **fields), *modules)
    with serving(tmp_path, **SMALL_STEPS if path == TUNED and "bert" not in family else {}) as client:
        assert client.path == path
        assert_embeds_alike(client, tmp_path)


@pytest.mark.parametrize(("family", "fields"), [("llama", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})])
def test_a_language_model_embeds_by_its_last_token_when_it_is_told_to(family, fields, tmp_path):
    write(tmp_path, family, "ForCausalLM", template=None, **fields)
    with serving(tmp_path, task="embed", **SMALL_STEPS) as client:
        assert_embeds_alike(client, tmp_path)


def test_the_older_switches_for_modes_and_case(tmp_path):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    modes = "Pooling", {"word_embedding_dimension": 64, **switches}
    add_modules(write(tmp_path), modes, transformer={"do_lower_case": True, "max_seq_length": 80})
    with serving(tmp_path) as client:
        assert_embeds_alike(client, tmp_path)
        assert_same(embed(client, "The CAT"), embed(client, "the cat"))
        assert client.engine.plan.max_model_len == 80


def test_what_todays_sentence_transformers_saves(embedder_folder, tmp_path):
    model = peer(embedder_folder)
    model.max_seq_length, model.truncate_dim, model.default_prompt_name = 90, 24, "topic"
    model.save(str(tmp_path))
    with serving(tmp_path) as client:
        assert client.engine.plan.max_model_len == 90
        assert_near(embed(client), peer(tmp_path).encode(TEXTS, normalize_embeddings=True))


@pytest.mark.parametrize("mode", ["mean", "cls", "weightedmean"])
def test_prompts_that_are_read_but_not_pooled(mode, tmp_path):
    add_modules(write(tmp_path), pooling(mode, include_prompt=False), prompts=PROMPTS, default_prompt_name="topic")
    with serving(tmp_path) as client:
        model = peer(tmp_path)
        assert_near(embed(client), model.encode(TEXTS))
        assert_near(embed(client, prompt_name="passage"), model.encode(TEXTS, prompt_name="passage"))
        assert_near(embed(client, input_type="query"), model.encode_query(TEXTS))


def test_a_document_does_not_get_a_default_prompt_that_is_for_queries(tmp_path):
    add_modules(write(tmp_path), pooling(), prompts={"query": "query: "}, default_prompt_name="query")
    with serving(tmp_path) as client:
        assert_near(embed(client, input_type="document"), peer(tmp_path).encode_document(TEXTS))


def test_a_pair_keeps_its_token_types_where_the_tokenizer_s_class_is_set_aside(reranker_folder, reranker, tmp_path):
    folder = shutil.copytree(reranker_folder, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "BertTokenizer"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({it: settings[it] for it in settings if "input_names" not in it})
    )
    with serving(folder) as client:
        assert type(client.engine.checkpoint.tokenizer).__name__ == "TokenizersBackend"
        assert_same(scores(client, QUERY), scores(reranker, QUERY))


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_an_embedder_scores_pairs_by_its_own_similarity(similarity, tmp_path):
    prompts = {"query": "query: ", "document": "passage: "}
    add_modules(write(tmp_path), pooling(), prompts=prompts, similarity_fn_name=similarity)
    with serving(tmp_path) as client:
        model = peer(tmp_path)
        assert_near(scores(client, QUERY), model.similarity(model.encode_query(QUERY), model.encode_document(TEXTS))[0])


def test_an_embedder_whose_texts_go_through_its_template(tmp_path):
    model = peer(write(tmp_path / "plain", "qwen3"))
    model.prompts["query"], model.max_seq_length = "Find:", 40
    model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.save(str(tmp_path))
    with serving(tmp_path) as client:
        model = peer(tmp_path)
        assert_near(embed(client, truncate_prompt_tokens=-1), model.encode(TEXTS))
        assert_near(embed(client, "cat", prompt_name="query"), model.encode_query(["cat"]))


def own_logits(folder, inputs):
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return np.array([model(**{name: torch.tensor([it]) for name, it in own.items()}).logits[0] for own in inputs])


@pytest.mark.parametrize(
    ("family", "fields", "path"),
    [
        ("bert", {}, TUNED),
        ("xlm-roberta", {"type_vocab_size": 1}, TUNED),
        ("llama", {}, TUNED),
        ("gpt2", {}, TUNED),
        ("gemma2", {"final_logit_softcapping": 0.5}, TUNED),
        ("electra", {}, WHOLE),
        ("distilbert", {}, WHOLE),
        ("gpt_neox", {}, WHOLE),
        ("bart", BART, WHOLE),
    ],
)
def test_a_head_gives_transformers_logits_for_texts_and_pairs(family, fields, path, tmp_path):
    write(tmp_path, family, CLASSIFIER, num_labels=1, **fields)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    with serving(tmp_path) as client:
        assert (client.path, client.engine.task) == (path, "classify")
        texts, pairs = logits(client), scores(client, QUERY, use_activation=False)
        assert_near(texts, own_logits(tmp_path, map(tokenizer, TEXTS)))
        assert_near(pairs, own_logits(tmp_path, (tokenizer(QUERY, text) for text in TEXTS))[:, 0])
        assert_same([logits(client, text, cache_salt=text)[0] for text in TEXTS], texts)
        assert_same([scores(client, QUERY, text, use_activation=False)[0] for text in TEXTS], pairs)


@pytest.mark.parametrize(("family", "ids"), [("xlm-roberta", [CLS, 9, PAD, 8, PAD, SEP]), ("llama", [7, 0, 8, 0, 0])])
def test_padding_among_the_ids_is_read_as_transformers_reads_it(family, ids, tmp_path):
    with serving(write(tmp_path, family, CLASSIFIER)) as client:
        assert_near(
            logits(client, [ids, ids[:2] + ids]),
            own_logits(tmp_path, ({"input_ids": it} for it in (ids, ids[:2] + ids))),
        )


@pytest.mark.parametrize(
    ("problem", "activation"),
    [(None, lambda it: it.softmax(1)), ("multi_label_classification", torch.sigmoid), ("regression", lambda it: it)],
)
def test_probabilities_follow_the_problem_type(problem, activation, tmp_path):
    names = {0: "no", 1: "maybe", 2: "yes"}
    with serving(write(tmp_path, "bert", CLASSIFIER, id2label=names, problem_type=problem)) as client:
        reply = post(client, "/classify", input=TEXTS)
        own = torch.from_numpy(column(reply, "logits"))
        np.testing.assert_allclose(column(reply, "probs"), activation(own), rtol=1e-12)
        assert column(reply, "label").tolist() == [names[at] for at in own.argmax(1).tolist()]
        assert_same(column(post(client, "/classify", input=TEXTS, use_activation=False), "probs"), own)
        assert "with 3 labels. It serves /classify," in refusal(client, "/v1/rerank")["message"]


def test_a_reward_model_reads_a_conversation_and_shares_its_prefix(tmp_path):
    write(tmp_path, "qwen2", CLASSIFIER, num_labels=1)
    chats = [[{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": it}] for it in ("Yes.", "No!")]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    with serving(tmp_path) as client:
        replies = [post(client, "/classify", messages=chat) for chat in chats]
        fresh = post(client, "/classify", messages=chats[1], cache_salt="other")
    assert_near(
        [column(it, "logits")[0] for it in replies], own_logits(tmp_path, map(tokenizer.apply_chat_template, chats))
    )
    cached = [it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in (*replies, fresh)]
    assert cached[0] == cached[2] == 0 < cached[1] and fresh["data"] == replies[1]["data"]


@pytest.mark.parametrize("stated", [{}, {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}])
def test_a_cross_encoder_s_score_has_the_activation_that_its_files_state(stated, tmp_path):
    edit_json(write(tmp_path / "old", "bert", CLASSIFIER, num_labels=1) / "config.json", **stated)
    model = peer(tmp_path / "old", CrossEncoder)
    model.save(str(tmp_path / "new"))
    for folder in ("old", "new"):
        with serving(tmp_path / folder) as client:
            assert_near(scores(client, QUERY), model.predict([(QUERY, text) for text in TEXTS]))


@pytest.mark.parametrize("family", ["qwen3", "olmo2"])
def test_a_language_model_reranks_by_yes_and_no_only_when_it_is_told_to(family, tmp_path):
    answers = "cross_encoder.modules.LogitScore", {"true_token_id": 40, "false_token_id": 50}
    modality = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": modality, "message": modality | {"format": "flat"}},
        "module_output_name": "causal_logits",
    }
    add_modules(write(tmp_path, family, "ForCausalLM"), answers, transformer=transformer, model_type="CrossEncoder")
    listed = (tmp_path / "modules.json").read_text().replace("models.cross_encoder", "cross_encoder")
    (tmp_path / "modules.json").write_text(listed)
    with serving(tmp_path, task="classify") as client:
        expected = peer(tmp_path, CrossEncoder).predict([(QUERY, text) for text in TEXTS[:3]])
        assert_near(scores(client, QUERY, TEXTS[:3]), expected)
    with serving(tmp_path) as client:
        assert client.engine.task == "generate"


def test_the_operator_s_template_writes_a_pair(tmp_path):
    template = "{% for it in messages %}{{ it.role }}={{ it.content }};{% endfor %}"
    with serving(write(tmp_path, "llama", CLASSIFIER, num_labels=1), {"chat_template": template}) as client:
        assert_same(scores(client, "a", "b", use_activation=False), logits(client, "query=a;document=b;")[0])


def test_an_input_that_the_model_fails_on_harms_no_other(tmp_path):
    with serving(write(tmp_path, "bart", CLASSIFIER, **BART)) as client:
        before = logits(client)
        error = refusal(client, "/classify", input=[[CLS, 5, SEP], [CLS, 5]])
        assert error["message"].startswith("input[1]: The model failed on this input")
        assert_same(logits(client), before)
