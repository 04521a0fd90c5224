import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from tiny_networks import generate_pixels

import comodal

MARKUP = "<img src=x onerror=alert(1)> & a dog #?%"


@pytest.fixture(scope="session")
def collection(models, tmp_path_factory):
    """A directory with 40 photos, two captions for each, their vectors and a space."""
    pytest.importorskip("fastapi", reason="needs the serve extra")
    from PIL import Image

    directory, rng = tmp_path_factory.mktemp("collection"), np.random.default_rng(0)
    (directory / "photos").mkdir()
    names = [f"{MARKUP}.png", *(f"{index}.png" for index in range(1, 40))]
    for seed, name in enumerate(names):
        Image.fromarray(generate_pixels(seed)).save(directory / "photos" / name)
    texts = [MARKUP, *(" ".join(rng.choice(["a", "dog", "cat", "runs"], 8)) for _ in range(79))]
    pl.DataFrame({"image": names * 2, "caption": texts}).write_csv(directory / "captions.csv")
    galleries = {"image": directory / "photos.parquet", "text": directory / "captions.parquet"}
    comodal.encode(directory / "photos", encoder=models.vit, output=galleries["image"])
    comodal.encode(directory / "captions.csv", encoder=models.bert, output=galleries["text"])
    space = comodal.fit(galleries, directory / "photos.comodal", method="linear", dim=8)
    Image.new("RGB", (9, 9)).save(directory / "photos" / "private.png")  # not an item
    previews = {"images": directory / "photos", "texts": directory / "captions.csv"}
    return SimpleNamespace(
        directory=directory, space=space, galleries=galleries, previews=previews, markup=MARKUP
    )


@pytest.fixture(scope="session")
def run_server():
    """A context manager that runs `comodal serve` on a free loopback port, and gives its URL."""

    @contextmanager
    def run_process(*arguments):
        command = [sys.executable, "-m", "comodal", "serve", *map(str, arguments), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                line = next(line for line in process.stderr if line.startswith(("serving", "error")))
                assert line.startswith("serving on http://127.0.0.1:"), line
                yield re.search(r"http://[\d.:]+", line)[0]
            finally:
                process.terminate()
            assert "Traceback" not in process.stderr.read()

    return run_process
