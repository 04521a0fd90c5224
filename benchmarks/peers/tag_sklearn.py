"""The peer of `comodal learn` and then `comodal tag`: TF-IDF and a linear SVM.

    python benchmarks/peers/tag_sklearn.py TRAIN.jsonl[.gz] TEST.jsonl[.gz] OUTPUT.csv

It writes each test scene's five best labels.
"""

import sys

import numpy as np
import polars as pl
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.svm import LinearSVC


def main(train_path: str, test_path: str, output: str) -> None:
    train, test = pl.read_ndjson(train_path), pl.read_ndjson(test_path)
    vectorizer, binarizer = (
        TfidfVectorizer(sublinear_tf=True),
        MultiLabelBinarizer(),
    )
    features = vectorizer.fit_transform(train["texts"].list.join(" "))
    classifier = OneVsRestClassifier(LinearSVC()).fit(
        features, binarizer.fit_transform(train["labels"].to_list())
    )
    scores = classifier.decision_function(vectorizer.transform(test["texts"].list.join(" ")))
    best = np.argsort(-scores)[:, :5]
    tags = {
        "id": test["id"].gather(np.repeat(np.arange(test.height), best.shape[1])),
        "label": binarizer.classes_[best].ravel().tolist(),
        "score": np.take_along_axis(scores, best, axis=1).ravel(),
    }
    pl.DataFrame(tags).write_csv(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
