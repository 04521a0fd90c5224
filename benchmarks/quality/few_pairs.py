"""Mean recall from a few pairs, with and without the rows that have no partner.

Usage: COMODAL_DATA=DIRECTORY python benchmarks/quality/few_pairs.py [MINILM_DIRECTORY]

A draw pairs n training items. Each view gets one half of the others, so no unpaired row has its partner
present. MINILM_DIRECTORY holds minilm-train.npy and minilm-test.npy: Flickr8k's first captions through
all-MiniLM-L6-v2.
"""

import os
import sys
from pathlib import Path
from time import process_time

import numpy as np

import comodal

DRAW_COUNT = 3


def remove_partners(left, right, pair_count, seed):
    """Return two views that pair by position, in which all but `pair_count` items miss one row."""
    unpaired_items = np.random.default_rng(seed).permutation(len(left))[pair_count:]
    left, right = left.astype(np.float32), right.astype(np.float32)
    left[unpaired_items[::2]] = right[unpaired_items[1::2]] = np.nan
    return {"left": left, "right": right}


def measure_case(name, path_templates, pair_count):
    train, test = (
        [np.load(str(path).format(split)) for path in path_templates] for split in ("train", "test")
    )
    test_views = dict(zip(("left", "right"), test, strict=True))
    for self_training in (False, True):
        recalls, seconds = [], []
        for seed in range(DRAW_COUNT):
            views = remove_partners(*train, pair_count, seed)
            start_time = process_time()
            space = comodal.fit(views, self_training=self_training)
            seconds.append(process_time() - start_time)
            recalls.append(space.evaluate(test_views)["mean_recall"].mean())
        print(
            f"{name}, {pair_count} pairs, {self_training=}: {np.mean(recalls):.1f} "
            f"from {np.round(recalls, 1)}, {np.mean(seconds):.1f} s of CPU a fit",
            flush=True,
        )


if __name__ == "__main__":
    vectors = Path(os.environ["COMODAL_DATA"]) / "vectors"
    text = vectors / "flickr8k/{}/text.npy"
    for count in (50, 100, 300):
        measure_case("flickr8k", [vectors / "flickr8k/{}/image.npy", text], count)
    measure_case("digits", [vectors / "digits/{}/fou.npy", vectors / "digits/{}/pix.npy"], 100)
    if len(sys.argv) > 1:
        measure_case("MiniLM to MPNet", [Path(sys.argv[1]) / "minilm-{}.npy", text], 20)
