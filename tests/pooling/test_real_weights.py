"""Published checkpoints against sentence-transformers. With `-s`, each prints its worst difference."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.embeddings import QUERY, texts
from tests.pooling.asking import TEXTS, assert_near, assert_same, embed, scores, serving

SAMPLE = [*TEXTS, "", "Привет, мир! 🦊 <s> [MASK]", *texts()[:12], " ".join(texts()[:20])]
CUT = {"truncate_prompt_tokens": -1}  # As sentence-transformers does unasked.
LARGER = [
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
]


def check(name, ask, expected):
    with serving(name, threads=2) as client:
        found = ask(client, SAMPLE)
        print(f"\n{name}: {client.path}, {np.abs(found - expected).max():.1e}")
        assert_near(found, expected)
        assert_same([ask(client, [text])[0] for text in SAMPLE], found)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", *(pytest.param(it, marks=pytest.mark.slow) for it in LARGER)]
)
def test_an_embedder(name):
    model = SentenceTransformer(name, device="cpu")
    check(name, lambda client, given: embed(client, given, **CUT), model.encode(SAMPLE))


def test_a_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    plain = [text.replace("[MASK]", "[mask]") for text in SAMPLE]  # In a pair, a spelling stays text.
    expected = CrossEncoder(name, device="cpu").predict([(QUERY, text) for text in plain])
    check(name, lambda client, given: scores(client, QUERY, given, **CUT), expected)
