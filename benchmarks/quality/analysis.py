"""`predict` against RidgeCV on test rows, and how often `explain` finds an axis in noise.

Usage: COMODAL_DATA=DIR python benchmarks/quality/analysis.py tcga|protein|nutrimouse|digits
       python benchmarks/quality/analysis.py noise TRIALS [ROWS WIDTH WIDTH]
"""

import logging
import os
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import comodal

DATA = Path(os.environ.get("COMODAL_DATA", "."))
FOLD_COUNT = 5


def read_views(pattern, names):
    return {name: comodal.read_view(DATA / pattern.format(name)) for name in names}


def split_folds(views):
    folds = np.arange(len(next(iter(views.values())))) % FOLD_COUNT
    return [
        tuple({name: view[mask] for name, view in views.items()} for mask in (folds != fold, folds == fold))
        for fold in range(FOLD_COUNT)
    ]


def predict_with_ridge(train, test, sources, target):
    def stack(views):
        return np.hstack([np.asarray(views[name], np.float32) for name in sources])

    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 6, 17)))
    return ridge.fit(stack(train), np.asarray(train[target], np.float32)).predict(stack(test))


def compare(splits, tasks):
    """Print the mean R² by feature over the test rows of `splits`, for each (sources, target) of `tasks`."""
    spaces = [comodal.fit(train, method="linear") for train, _ in splits]  # predictions ignore the method
    for sources, target in tasks:
        truth = np.vstack([np.asarray(test[target], float) for _, test in splits])
        predictions = [
            space.predict({name: test[name] for name in sources}, target)
            for space, (_, test) in zip(spaces, splits, strict=True)
        ]
        values = np.vstack([prediction.values.drop("id", strict=False) for prediction in predictions])
        ridge = np.vstack([predict_with_ridge(*split, sources, target) for split in splits])
        recorded = np.mean([prediction.scores["r2"].mean() for prediction in predictions])
        scores = (
            f"{r2_score(truth, values):.3f} (recorded {recorded:.3f}), RidgeCV {r2_score(truth, ridge):.3f}"
        )
        print(f"{target} from {', '.join(sources)}: {scores}")


def measure_noise(trial_count, row_count=40, *widths):
    p_values = []
    for seed in range(trial_count):
        rng = np.random.default_rng([seed, row_count])
        views = {
            f"v{index}": rng.normal(size=(row_count, width))
            for index, width in enumerate(widths or (120, 21))
        }
        p_values.append(comodal.explain(comodal.fit(views))["p_value"].min())
    for level in (0.01, 0.05, 0.1):
        print(f"any p < {level} in {np.mean(np.array(p_values) < level):.1%} of {trial_count} trials")


def main(name, *arguments):
    logging.disable(logging.WARNING)
    if name == "noise":
        measure_noise(*map(int, arguments))
    elif name == "tcga":
        split = [read_views(f"tables/tcga/{part}/{{}}.csv", ["mrna", "mirna"]) for part in ("train", "test")]
        compare([split], [(["mrna"], "mirna"), (["mirna"], "mrna")])
    elif name == "protein":
        views = read_views("tables/tcga/train/{}.csv", ["mrna", "mirna", "protein"])
        compare(split_folds(views), [(["mrna"], "protein"), (["mrna", "mirna"], "protein")])
    elif name == "nutrimouse":
        views = read_views("tables/nutrimouse/{}.csv", ["gene", "lipid", "design"])
        compare(split_folds(views), [(["gene"], "lipid"), (["lipid"], "gene"), (["gene", "design"], "lipid")])
    elif name == "digits":
        names = ["fac", "fou", "kar", "mor", "pix", "zer"]
        split = [read_views(f"vectors/digits/{part}/{{}}.npy", names) for part in ("train", "test")]
        compare(
            [split], [(["fou"], "pix"), (["pix"], "fou"), (["pix"], "kar"), (["fou", "mor", "zer"], "pix")]
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
