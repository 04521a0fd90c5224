"""Mean recall on real test rows, with default settings."""

import numpy as np
import pytest
from planted import measure_recall

import comodal

DIGIT_VIEWS = ("fac", "fou", "kar", "pix", "zer")


def load_views(data, name, split, views):
    return {view: np.load(data / "vectors" / name / split / f"{view}.npy") for view in views}


@pytest.mark.parametrize(
    ("name", "views", "method", "min_recall"),
    [
        ("flickr8k", ("image", "text"), "linear", 55),
        ("digits", ("fou", "pix"), "auto", 51),
        ("digits", DIGIT_VIEWS, "auto", 72.5),
    ],
)
def test_mean_recall(data, name, views, method, min_recall):
    space = comodal.fit(load_views(data, name, "train", views), method=method)
    assert measure_recall(space, load_views(data, name, "test", views)) >= min_recall


def test_fifty_pairs_and_the_unpaired_rest(data):
    train, test = (
        {view: np.load(data / f"vectors/flickr8k/{split}/{view}.npy") for view in ("image", "text")}
        for split in ("train", "test")
    )
    unpaired_items = np.random.default_rng(2).permutation(7000)[50:]
    train["image"][unpaired_items[::2]] = train["text"][unpaired_items[1::2]] = np.nan
    assert comodal.fit(train).evaluate(test)["mean_recall"][-1] >= 21
