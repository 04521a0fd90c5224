from itertools import pairwise

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from comodal.concepts.counting.indexing import index_tokens
from comodal.concepts.counting.tokenizers import join_tokens, normalize_word, tokenize


def split_tokens(text, tokenizer="default"):
    return tokenize(pl.Series([text]), tokenizer).item().to_list()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A Dog's well-worn ball, 2 cats.", "a dog's well-worn ball 2 cats"),
        ("the dog’s ‘ball’ -- dogs' -x- a--b snake_case", "the dog's ball dogs x a b snake case"),
        ("Cafe\u0301 CAFÉ co\u00adoperate non\u2011stop", "café café cooperate non-stop"),
        ("İSTANBUL İstanbul ılık", "istanbul istanbul ılık"),
        ("ΟΔΟΣ Οδος ΣΟΦΙΑ", "οδος οδος σοφια"),
        ("कुत्ता दौड़ता है।", "कुत्ता दौड़ता है"),
        ("می\u200cروم، كَلْب", "می\u200cروم كَلْب"),
        ("一只狗，穿T恤的3人。", "一 只 狗 穿 t 恤 的 3 人"),
        ("コーヒーか\u3099好き・iPhone", "コ ー ヒ ー が 好 き iphone"),
        ("สุนัขวิ่ง", "สุ นั ข วิ่ ง"),
        ("개가 달린다", "개가 달린다"),
        ("❤\ufe0f 🐕 \u0301 ...\t\n\u00a0", ""),
    ],
)
def test_default_tokens(text, expected):
    assert split_tokens(text) == expected.split()


@given(st.lists(st.text(st.sampled_from("aΣİ狗ก' -’\u0301\u0e31\u00ad\n.") | st.characters(codec="utf-8"))))
def test_index_tokens_equals_tokenize(texts):
    texts = pl.Series(texts, dtype=pl.String)
    indexed = index_tokens(texts)
    words = [indexed.names[int(index)] for index in indexed.indices]
    assert [words[start:stop] for start, stop in pairwise(indexed.offsets)] == tokenize(texts).to_list()


def test_normalize_word_matches_the_tokenizer():
    for word in ("Dog’s", "Cafe\u0301", "İzmir", "ΟΔΟΣ"):
        assert [normalize_word(f" {word} ")] == split_tokens(word)


def test_phrases_have_spaces_only_where_their_script_does():
    for phrase in ("hot dog", "长颈鹿", "t恤", "สุนัข", "개가 달린다"):
        assert join_tokens(split_tokens(phrase)) == phrase


def test_nltk_tokens_need_no_download(monkeypatch):
    nltk = pytest.importorskip("nltk")
    monkeypatch.setattr(nltk.data, "path", [])
    assert " ".join(split_tokens("The dog doesn't run. It's here, now.", "nltk")) == (
        "the dog does n't run . it 's here , now ."
    )
