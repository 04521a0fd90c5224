"""A repeated item counts once, and ids that are classes are not items."""

import numpy as np
import pytest
from planted import compute_cosines, make_views

import comodal
from comodal import Aligner, ComodalError, View

TRAIN, TEST = make_views(300, noise=2)
FIXED = {"dim": 5, "shrinkage": 0.1, "power": 1}


def select_items(start, stop, has_ids=True):
    ids = [f"item{index}" for index in range(start, stop)] if has_ids else None
    return {view: View(rows[start:stop], ids) for view, rows in TRAIN.items()}


def assert_equals_one_fit(space):
    assert space.record["items"] == 300
    expected = compute_cosines(comodal.fit(TRAIN, method="linear", **FIXED), TEST)
    np.testing.assert_allclose(compute_cosines(space, TEST), expected, atol=1e-4)


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("ranges", [[(0, 100), (0, 200), (0, 300)], [(0, 150), (100, 250), (200, 300)]])
def test_overlapping_batches_updates_and_shards_equal_one_fit(ranges, has_ids, tmp_path):
    aligner = Aligner(**FIXED)
    for index, item_range in enumerate(ranges):
        batch = select_items(*item_range, has_ids)
        aligner.partial_fit(batch)
        updated = comodal.fit(batch, tmp_path / "space", update=True, **FIXED)
        for name, view in batch.items():
            view.save(tmp_path / f"{name}{index}.npz")
    sharded = comodal.fit({name: tmp_path / f"{name}?.npz" for name in "ab"}, method="linear", **FIXED)
    for space in (aligner.space_, updated, sharded):
        assert_equals_one_fit(space)


@pytest.mark.parametrize("has_ids", [True, False])
def test_an_update_with_nothing_new_changes_nothing(has_ids, tmp_path):
    space = comodal.fit(select_items(0, 200, has_ids), tmp_path / "space", updatable=True)
    contents = {path: path.read_bytes() for path in tmp_path.glob("space*")}
    comodal.fit(select_items(20, 90, has_ids), tmp_path / "space", update=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("space*")} == contents
    assert Aligner.from_space(space).partial_fit(select_items(7, 8, has_ids)).space_ is space


def test_equal_vectors_are_different_items_under_other_ids_or_by_coincidence():
    renamed = {
        view: View(rows[:50], [f"other{index}" for index in range(50)]) for view, rows in TRAIN.items()
    }
    assert Aligner().partial_fit(select_items(0, 100)).partial_fit(renamed).space_.record["items"] == 150
    batches = [{view: rows[key] for view, rows in TRAIN.items()} for key in (np.r_[:100], np.r_[100:200, 5])]
    assert comodal.merge([comodal.fit(batch, updatable=True) for batch in batches]).record["items"] == 201


@pytest.mark.parametrize("has_ids", [True, False])
def test_merge_says_how_many_items_overlap(has_ids):
    spaces = [comodal.fit(select_items(*key, has_ids), updatable=True) for key in [(0, 150), (110, 300)]]
    with pytest.raises(ComodalError, match=r"^40 of one space's 190 items"):
        comodal.merge(spaces)


@pytest.mark.parametrize("rows_per_word", [1, 3, 50])
def test_class_names_as_ids_are_classes(rows_per_word):
    rng = np.random.default_rng(0)
    centres, words = rng.standard_normal((10, 64)), rng.standard_normal((10, 32))
    classes, word_classes = np.arange(800) % 10, np.arange(10 * rows_per_word) % 10
    images = centres[classes] + 2 * rng.standard_normal((800, 64))
    texts = words[word_classes] + 0.1 * rng.standard_normal((len(word_classes), 32))
    names = np.array([f"class{index}" for index in range(10)])
    views = {"word": View(texts, names[word_classes]), "image": View(images[:500], names[classes[:500]])}
    space = comodal.fit(views, updatable=True)
    assert space.record["items"] == 500 and space.record["held_out"]["aligned"]
    cosines = space.transform("image", images[500:]) @ space.transform("word", words).T
    assert np.mean(cosines.argmax(axis=1) == classes[500:]) > 0.9
    batch = {**views, "image": View(images[490:520], names[classes[490:520]])}
    assert Aligner.from_space(space).partial_fit(batch).space_.record["items"] == 520


def test_five_captions_stay_one_item_and_the_counts_are_logged(caplog):
    caplog.set_level("INFO", "comodal")
    views = {"a": View(TRAIN["a"][:12], range(12)), "b": View(TRAIN["b"][:60], np.arange(60) // 5)}
    assert comodal.fit(views, method="linear").record["items"] == 12
    assert "12 rows of 'a' and 60 rows of 'b' became 12 items" in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_class_names_as_ids_work_with_five_rows_a_class(seed):
    rng = np.random.default_rng(seed)
    centres, words = rng.standard_normal((10, 24)), rng.standard_normal((10, 16))
    classes = np.arange(450) % 10
    images = centres[classes] + rng.standard_normal((450, 24))
    names = np.array([f"class{index}" for index in range(10)])
    space = comodal.fit({"image": View(images[:50], names[classes[:50]]), "word": View(words, names)})
    cosines = space.transform("image", images[50:]) @ space.transform("word", words).T
    assert np.mean(cosines.argmax(axis=1) == classes[50:]) > 0.7
