"""Query an old index with a new encoder, without encoding the indexed items again.

Two stand-in encoders describe scikit-learn's handwritten digits. A few hundred items that both have
encoded teach a map from the new vectors into the old ones. The mapped queries fetch 100 candidates from
the index as it is, and the new encoder ranks those.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

import comodal

pixels = load_digits().data / 16
rng = np.random.default_rng(0)
principal_axes = PCA(12, random_state=0).fit(pixels)
filters = rng.standard_normal((64, 256))


def encode_old(images: np.ndarray) -> np.ndarray:
    return normalize(principal_axes.transform(images))


def encode_new(images: np.ndarray) -> np.ndarray:
    return normalize(np.maximum((images - 0.3) @ filters, 0))


# The index, built long ago: unit vectors from the old encoder, searched by inner product.
sample, indexed = np.split(rng.permutation(pixels), [500])
index = encode_old(indexed)

space = comodal.fit({"old": encode_old(sample), "new": encode_new(sample)}, into="old")

# Each query is a noisy scan of an indexed digit.
scans = indexed + rng.normal(0, 0.15, indexed.shape)
queries = encode_new(scans)
candidates = np.argsort(-space.transform("new", queries) @ index.T)[:, :100]
new_vectors = encode_new(indexed)  # a service would encode only the candidates, and cache them
reranked = [
    rows[np.argmax(new_vectors[rows] @ query)] for query, rows in zip(queries, candidates, strict=True)
]

for name, results in {
    "old encoder": (encode_old(scans) @ index.T).argmax(axis=1),
    "new encoder, mapped": candidates[:, 0],
    "mapped, then re-ranked": reranked,
}.items():
    print(f"{name}: {np.mean(results == np.arange(len(index))):.1%} of {len(index):,} scans find their digit")
