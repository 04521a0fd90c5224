from itertools import combinations

import numpy as np
import polars as pl
import pytest
from scene_formats import write_lines

import comodal
from comodal.errors import ComodalError

ALPHABETS = [
    "abcdefghijklmnopqrstuvwxyz",
    "абвгдежзиклмнопрстуфхцчш",
    "".join(map(chr, range(0x4E00, 0x4F00))),
]


def generate_text(rng, alphabet=ALPHABETS[0], word_count=14):
    return " ".join("".join(rng.choice(list(alphabet), 5)) for _ in range(word_count))


def list_groups(duplicates):
    return sorted(duplicates.group_by("group").agg(pl.col("id").sort())["id"].to_list())


@pytest.mark.parametrize("alphabet", ALPHABETS, ids=["latin", "cyrillic", "han"])
def test_planted_copies_are_the_only_groups_in_any_order(alphabet):
    rng = np.random.default_rng(0)
    texts = [generate_text(rng, alphabet) for _ in range(200)]
    copies = [texts[0], f"{texts[1].upper()}!!", texts[2].replace(" ", " ,  "), texts[3][:-1], texts[4][6:]]
    scenes = [{"id": f"a{index}", "labels": ["x"], "texts": [text]} for index, text in enumerate(texts)]
    scenes += [{"id": f"b{index}", "labels": ["x"], "texts": [text]} for index, text in enumerate(copies)]
    duplicates = comodal.find_duplicates(scenes)
    assert list_groups(duplicates) == [[f"a{index}", f"b{index}"] for index in range(5)]
    assert comodal.find_duplicates(scenes[::-1]).equals(duplicates)
    assert comodal.find_duplicates(scenes, min_similarity=1)["group"].n_unique() == 3


def test_groups_agree_with_a_comparison_of_all_pairs():
    rng = np.random.default_rng(1)
    originals = [generate_text(rng).split() for _ in range(60)]
    texts = [" ".join(words[:length]) for words in originals for length in (14, rng.integers(7, 14))]
    shingles = [{f" {text}  "[start : start + 4] for start in range(len(text))} for text in texts]
    expected = [
        sorted([str(left), str(right)])
        for left, right in combinations(range(len(texts)), 2)
        if len(shingles[left] & shingles[right]) >= 0.8 * len(shingles[left] | shingles[right])
    ]
    assert 10 < len(expected) < 50
    assert list_groups(comodal.find_duplicates([{"text": text} for text in texts])) == sorted(expected)


def test_conflicts_come_first_and_ignore_order_and_missing_labels():
    scenes = [
        {"id": "1", "labels": ["a", "b"], "texts": ["one dog", "only here", "only here"]},
        {"id": "2", "labels": ["b", "a"], "texts": ["One dog."]},
        {"id": "3", "labels": [], "texts": ["one dog", " "]},
        {"id": "4", "labels": ["a"], "texts": ["🙂", " "]},
        {"id": "5", "labels": ["b"], "texts": ["🙂"]},
        {"id": "6", "labels": ["b"], "texts": ["🙁"]},
    ]
    rows = comodal.find_duplicates(scenes).select("group", "id", "conflict").rows()
    assert rows == [(1, "4", True), (1, "5", True), (2, "1", False), (2, "2", False), (2, "3", False)]


def test_a_text_that_repeats_very_often_is_one_group():
    texts = [
        f"your order is on its way to the address that you gave us {index % 999}" for index in range(50_000)
    ]
    duplicates = comodal.find_duplicates(pl.DataFrame({"text": texts}))
    assert duplicates["group"].to_list() == [1] * len(texts)


def test_the_command_reports_leaks_without_auditing_labels(cli, tmp_path):
    train = write_lines(tmp_path / "train.jsonl", [{"texts": ["a red bus"]}, {"texts": ["a cat"]}])
    test = write_lines(tmp_path / "test.jsonl", [{"texts": ["A cat."]}])
    result = cli("audit", train, test, "--duplicates", tmp_path / "duplicates.csv")
    table = pl.read_csv(tmp_path / "duplicates.csv")
    assert table.columns == ["group", "file", "id", "labels", "conflict", "text"]
    assert table.select("file", "id").rows() == [("test.jsonl", 2), ("train.jsonl", 1)]
    assert "test.jsonl: 1 scenes" in result.err


def test_no_duplicates_is_an_empty_table_and_no_text_is_an_error():
    assert comodal.find_duplicates([{"text": "a"}]).shape == (0, 6)
    with pytest.raises(ComodalError, match="no scene has text"):
        comodal.find_duplicates([{"labels": ["a"]}])
    with pytest.raises(ComodalError, match="min_similarity"):
        comodal.find_duplicates([{"text": "a"}], min_similarity=0.2)
