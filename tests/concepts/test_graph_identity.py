"""Content hashes, image names, repeated merges and the legacy tokenizer."""

import json

import numpy as np
import polars as pl
import pytest

import comodal
from comodal import ComodalError, ConceptGraph
from comodal.concepts.counting.history import concatenate_hashes, hash_scenes
from comodal.concepts.counting.indexing import index_tokens
from comodal.concepts.counting.tokenizers import tokenize
from comodal.data.scenes import SCENE_SCHEMA, measure_scenes


def test_small_and_large_batches_have_equal_hashes_and_sizes():
    spaces = [chr(code) for code in range(0x3001) if chr(code).isspace()] + ["\u200b", "\ufeff", ""]
    rows = [
        (
            [None, "", "é", "7"][index % 4],
            ["e\u0301", "é", "b", "b"][: index % 5],
            [f"{space}é{space}", space],
        )
        for index, space in enumerate(spaces * 2)
    ]
    batch = pl.DataFrame([*rows, ("x", [], [])], SCENE_SCHEMA, orient="row")
    slices = list(batch.iter_slices(3))
    np.testing.assert_equal(tuple(concatenate_hashes(map(hash_scenes, slices))), tuple(hash_scenes(batch)))
    np.testing.assert_equal(np.hstack(list(map(measure_scenes, slices))), measure_scenes(batch))


def write_coco(path, file_names):
    images = [{"id": index, "file_name": name} for index, name in enumerate(file_names)]
    annotations = [{"image_id": image["id"], "category_id": 1} for image in images]
    categories = [{"id": 1, "name": "dog"}]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def test_images_with_equal_ids_and_labels_differ_by_file_name(tmp_path):
    first = write_coco(tmp_path / "first.json", ["a.jpg", "b.jpg"])
    second = write_coco(tmp_path / "second.json", ["c.jpg", "d.jpg"])
    graph = comodal.learn([first, second], tmp_path / "graph.comodal")
    assert graph.counts.scenes == 4
    assert ConceptGraph().update(first).merge(ConceptGraph().update(second)).counts == graph.counts
    assert graph.update(write_coco(tmp_path / "grown.json", ["a.jpg", "b.jpg", "e.jpg"])).counts.scenes == 5
    rows = [{"id": 0, "file_name": "a.jpg", "label": "dog"}, {"id": 1, "file_name": "f.jpg", "label": "dog"}]
    graph = ConceptGraph().update(first).update(rows[1:])
    assert graph.update(rows).update(pl.DataFrame(rows)).counts.scenes == 3
    assert comodal.read_scenes(first).collect().schema == SCENE_SCHEMA


def test_file_name_that_repeats_the_id_is_ignored(tmp_path):
    graph = ConceptGraph().update(write_coco(tmp_path / "coco.json", ["000.jpg", "001.jpg"]))
    assert graph.update([{"id": index, "labels": ["dog"]} for index in range(2)]).counts.scenes == 2


@pytest.mark.parametrize("has_ids", [True, False])
def test_merge_into_an_input_can_be_repeated(tmp_path, has_ids):
    left, right = tmp_path / "left.comodal", tmp_path / "right.comodal"
    for path in (left, right):
        ConceptGraph().update(
            {"id": path.stem if has_ids else None, "labels": "dog", "texts": path.stem}
        ).save(path)
    comodal.merge([left, right], left, force=True)
    content = left.read_bytes()
    assert comodal.merge([left, right], left, force=True).counts.scenes == 2
    assert left.read_bytes() == content


def test_merge_into_an_input_space_can_be_repeated(tmp_path):
    rng = np.random.default_rng(0)
    left, right = tmp_path / "left.comodal", tmp_path / "right.comodal"
    for path in (left, right):
        vectors = rng.normal(size=(60, 4))
        views = {"a": vectors, "b": vectors + rng.normal(size=(60, 4))}
        comodal.fit(views, path, method="linear", updatable=True)
    comodal.merge([left, right], left, force=True)
    content = left.read_bytes()
    comodal.merge([left, right], left, force=True)
    assert left.read_bytes() == content


@pytest.mark.parametrize(
    ("text", "expected", "legacy"),
    [
        ("C++, C# and F#.", "c++ c# and f#", "c c and f"),
        ("the U.S. (U.S.A) e.g.", "the u.s. u.s.a e.g.", "the u s u s a e g"),
        ("U.S.-based Objective-C++11", "u.s. based objective-c++ 11", "u s based objective-c 11"),
        ("Plan B. A dog.It is #1 a+b", "plan b a dog it is 1 a b", "plan b a dog it is 1 a b"),
    ],
)
def test_names_with_symbols_are_tokens(text, expected, legacy):
    for tokenizer, tokens in (("default", expected.split()), ("legacy", legacy.split())):
        assert tokenize(pl.Series([text]), tokenizer).to_list() == [tokens]
        indexed = index_tokens(pl.Series([text]), tokenizer)
        assert indexed.names.gather(indexed.indices).to_list() == tokens


def test_legacy_graph_merges_only_with_equally_tokenized_counts():
    old, plain, symbolic = (
        {"labels": "code", "texts": text} for text in ("C++ code", "Rust code", "C# code")
    )
    legacy = ConceptGraph(tokenizer="legacy").update(old)
    merged = ConceptGraph().update(plain).merge(legacy)
    assert merged.update(symbolic).counts.words == ["c", "code", "rust"]
    with pytest.raises(ComodalError, match="--tokenizer legacy"):
        legacy.merge(ConceptGraph().update(symbolic))
