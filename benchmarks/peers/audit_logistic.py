"""The curator's own script: label errors from a cross-validated TF-IDF logistic regression.

    python benchmarks/peers/audit_logistic.py SCENES.jsonl[.gz] OUTPUT.parquet

It writes a row for each scene and label: id, label, present, and the probability of the label given the text.
"""

import sys
import warnings

import numpy as np
import polars as pl
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer


def predict_labels(scenes: pl.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the label names, and their presence and out-of-fold probabilities, both (scenes, labels)."""
    features = TfidfVectorizer(min_df=2, sublinear_tf=True).fit_transform(scenes["texts"].list.join(" "))
    binarizer = MultiLabelBinarizer()
    presence = binarizer.fit_transform(scenes["labels"].to_list())
    classifier = OneVsRestClassifier(LogisticRegression(C=10, solver="liblinear"))
    warnings.filterwarnings("ignore", "Label not .* is present in all training examples")
    folds = KFold(5, shuffle=True, random_state=0)
    probabilities = cross_val_predict(classifier, features, presence, cv=folds, method="predict_proba")
    return binarizer.classes_.astype(str), presence, probabilities


if __name__ == "__main__":
    scenes = pl.read_ndjson(sys.argv[1])
    labels, presence, probabilities = predict_labels(scenes)
    cells = scenes.select("id").join(
        pl.DataFrame({"label": labels}), how="cross", maintain_order="left_right"
    )
    cells.with_columns(present=presence.ravel() > 0, probability=probabilities.ravel()).write_parquet(
        sys.argv[2]
    )
