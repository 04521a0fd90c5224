"""Measure `fit --unpaired`. The two views get disjoint halves of the training items.

    COMODAL_DATA=... python benchmarks/quality/unpaired.py MINILM_TRAIN.npy MINILM_TEST.npy

The two files hold all-MiniLM-L6-v2's vectors of the captions in vectors/flickr8k/{train,test}/items.csv.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import comodal

VECTORS = Path(os.environ["COMODAL_DATA"], "vectors")
SCIFACT_TRAINING_ROWS = 4600

Splits = list[np.ndarray]


def load_flickr8k(view: str) -> Splits:
    return [np.load(VECTORS / "flickr8k" / split / f"{view}.npy") for split in ("train", "test")]


def load_scifact(encoder: str) -> Splits:
    return np.split(np.load(VECTORS / "scifact" / encoder / "corpus.npz")["vectors"], [SCIFACT_TRAINING_ROWS])


def measure_recall(work: str, left: Splits, right: Splits, seed: int = 0) -> None:
    left_rows, right_rows = np.array_split(np.random.default_rng(seed).permutation(len(left[0])), 2)
    start_time = time.process_time()
    space = comodal.fit({"a": left[0][left_rows], "b": right[0][right_rows]}, unpaired=True)
    cpu_seconds = time.process_time() - start_time
    recall = space.evaluate({"a": left[1], "b": right[1]})["mean_recall"][-1]
    print(f"{work}: mean recall {recall:.1f}, {cpu_seconds:.1f} s, {space.record['alignments']}", flush=True)


if __name__ == "__main__":
    minilm_captions = [np.load(path) for path in sys.argv[1:3]]
    for draw in range(3):
        measure_recall("captions, MiniLM and MPNet", minilm_captions, load_flickr8k("text"), draw)
    measure_recall("photos and captions", load_flickr8k("image"), load_flickr8k("text"))
    for encoder in ("e5", "paraphrase"):
        measure_recall(f"SciFact, {encoder} and MiniLM", load_scifact(encoder), load_scifact("minilm"))
