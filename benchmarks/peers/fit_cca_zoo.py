"""The peer of `comodal fit`: cca-zoo, tuned for retrieval on held-out rows and then refitted on all.

    python benchmarks/peers/fit_cca_zoo.py FOLDER linear image text
    python benchmarks/peers/fit_cca_zoo.py FOLDER kernel fou fac kar pix zer

FOLDER holds train/VIEW.npy and test/VIEW.npy. Five shrinkages are fitted, and each is scored at several
dimensions, which costs no further fit. It prints its choices and the test rows' mean recall, as JSON.
"""

import json
import sys
from itertools import permutations
from pathlib import Path

import numpy as np
from cca_zoo.linear import RidgeCCA
from cca_zoo.nonparametric import KCCA

SHRINKAGES = {"linear": (0.5, 0.8, 0.9, 0.95, 0.98), "kernel": (1e-4, 1e-3, 3e-3, 1e-2, 0.1)}
DIMENSIONS = (16, 32, 48, 64, 96, 128, 192, 256)
HELD_OUT = 1 / 7


def mean_recall(views: list[np.ndarray], dim: int) -> float:
    """R@1, R@5 and R@10 by cosine, averaged over every direction."""
    units = [view[:, :dim] / np.linalg.norm(view[:, :dim], axis=1, keepdims=True) for view in views]
    recalls = []
    for queries, gallery in permutations(units, 2):
        scores = queries @ gallery.T
        ranks = (scores >= scores.diagonal()[:, None]).sum(axis=1)
        recalls += [(ranks <= k).mean() for k in (1, 5, 10)]
    return 100 * float(np.mean(recalls))


def fitted(method: str, views: list[np.ndarray], shrinkage: float, dim: int):
    if method == "kernel":
        return KCCA(min(dim, len(views[0]) // 2), shrinkage=shrinkage, kernel="rbf").fit(views)
    return RidgeCCA(min(dim, *(view.shape[1] for view in views)), shrinkage=shrinkage).fit(views)


def scaled(folder: str, method: str, name: str) -> list[np.ndarray]:
    """The training and test rows, with unit rows for embeddings (linear) and standard columns (kernel)."""
    parts = [np.load(Path(folder, part, f"{name}.npy")).astype(np.float32) for part in ("train", "test")]
    if method == "linear":
        parts = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in parts]
    variances = parts[0].var(axis=0)
    spread = np.sqrt(variances.mean() if method == "linear" else np.where(variances > 0, variances, 1))
    return [(rows - parts[0].mean(axis=0)) / spread for rows in parts]


def main(folder: str, method: str, *names: str) -> None:
    train, test = map(list, zip(*(scaled(folder, method, name) for name in names), strict=True))
    order = np.random.default_rng(0).permutation(len(train[0]))
    validation_rows, training_rows = np.split(order, [round(HELD_OUT * len(order))])
    trials = []
    for shrinkage in SHRINKAGES[method]:
        model = fitted(method, [view[training_rows] for view in train], shrinkage, max(DIMENSIONS))
        mapped = model.transform([view[validation_rows] for view in train])
        trials += [(mean_recall(mapped, dim), shrinkage, dim) for dim in DIMENSIONS]
    _, shrinkage, dim = max(trials)
    recall = mean_recall(fitted(method, train, shrinkage, dim).transform(test), dim)
    print(json.dumps({"shrinkage": shrinkage, "dim": dim, "mean_recall": round(recall, 1)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
