"""Measure shared spaces by mean recall on real test rows, and print one table.

    COMODAL_DATA=... python benchmarks/quality/spaces.py [flickr8k] [captions] [digits] [alignxpert] [media]

Without arguments it runs them all. `media` encodes 8,000 photos, which takes half an hour on one core;
PHOTO_COUNT limits the training photos. `benchmarks/peers/fit_cca_zoo.py` gives the peer's figures.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

import comodal
from comodal.cli.output import show

FIVE = ("fac", "fou", "kar", "pix", "zer")
PHOTOS = ("image", "text")

Row = tuple[str, str, float]


def get_split_directory(name: str, split: str) -> Path:
    return Path(os.environ["COMODAL_DATA"], "vectors", name, split)


def load_views(name: str, split: str, views: Sequence[str]) -> dict[str, np.ndarray]:
    return {view: np.load(get_split_directory(name, split) / f"{view}.npy") for view in views}


def measure_recall(work: str, train: dict, test: dict, **options: object) -> Row:
    space = comodal.fit(train, **options)
    return work, repr(space), space.evaluate(test)["mean_recall"][-1]


def measure_flickr8k() -> Iterator[Row]:
    train, test = (load_views("flickr8k", split, PHOTOS) for split in ("train", "test"))
    yield measure_recall("flickr8k", train, test)
    yield measure_recall("flickr8k, linear", train, test, method="linear")
    yield measure_recall("flickr8k, kernel", train, test, method="kernel")
    yield measure_recall("flickr8k, contrastive", train, test, method="contrastive")
    yield measure_recall("flickr8k, first 1,750", {view: rows[:1750] for view, rows in train.items()}, test)
    for view in PHOTOS:
        yield measure_recall(f"flickr8k, ridge into {view}", train, test, method="ridge", into=view)


def measure_alignxpert() -> Iterator[Row]:
    train, test = (load_views("flickr8k", split, PHOTOS) for split in ("train", "test"))
    yield measure_recall("flickr8k, alignxpert", train, test, method="alignxpert")
    yield measure_recall(
        "flickr8k, as printed", train, test, method="alignxpert", dim=768, alignxpert={"as_printed": True}
    )
    train, test = (load_views("digits", split, ("fou", "pix")) for split in ("train", "test"))
    yield measure_recall("digits, alignxpert", train, test, method="alignxpert")


def measure_captions() -> Iterator[Row]:
    def read(split: str) -> dict[str, comodal.View]:
        directory = get_split_directory("flickr8k", split)
        text = comodal.read_view(directory / "captions.npz")
        photos = comodal.read_view(directory / "image.npy", ids=directory / "items.csv")
        return {"image": select_rows(photos, photos.ids.is_in(text.ids.implode())), "text": text}

    def select_rows(view: comodal.View, mask: pl.Series) -> comodal.View:
        return comodal.View(view.vectors[:][mask.to_numpy()], view.ids.filter(mask))

    train, test = read("train"), read("test")
    yield measure_recall("2,000 photos, five captions", train, test)
    first = select_rows(train["text"], train["text"].ids.is_first_distinct())
    yield measure_recall("2,000 photos, one caption", {**train, "text": first}, test)


def measure_digits() -> Iterator[Row]:
    two = ("fou", "pix")
    yield measure_recall(
        "digits, fou and pix", load_views("digits", "train", two), load_views("digits", "test", two)
    )
    train, test = (load_views("digits", split, FIVE) for split in ("train", "test"))
    yield measure_recall("digits, five views", train, test)
    yield measure_recall("digits, fitted with mor", train | load_views("digits", "train", ["mor"]), test)
    rng = np.random.default_rng(0)
    incomplete = {
        view: np.where(rng.random((len(rows), 1)) < 0.3, np.nan, rows) for view, rows in train.items()
    }
    yield measure_recall("digits, 30% missing", incomplete, test)


def measure_media() -> Iterator[Row]:
    def encode_split(name: str, photo_count: int | None) -> dict[str, comodal.View]:
        directory = Path(os.environ["COMODAL_DATA"], "media", name)
        photos = {path.name: path for path in sorted((directory / "images").iterdir())[:photo_count]}
        captions = pl.read_csv(directory / "captions.csv").filter(pl.col("image").is_in(list(photos)))
        return {"image": comodal.encode(photos), "text": comodal.encode(captions)}

    train = encode_split("flickr8k-train", int(os.environ.get("PHOTO_COUNT", "7000")))
    test = encode_split("flickr8k", None)
    standard = {
        name: comodal.View(view.vectors[:, : view.encoder["layers"]["standard_width"]], view.ids)
        for name, view in train.items()
    }
    yield measure_recall("photos, standard vectors", standard, test)
    yield measure_recall("photos, layer features", train, test)
    yield measure_recall("photos, contrastive", train, test, method="contrastive")


if __name__ == "__main__":
    parts = {
        "flickr8k": measure_flickr8k,
        "captions": measure_captions,
        "digits": measure_digits,
        "alignxpert": measure_alignxpert,
        "media": measure_media,
    }
    rows = [row for name in sys.argv[1:] or parts for row in parts[name]()]
    show(pl.DataFrame(rows, ["work", "space", "mean_recall"], orient="row"))
