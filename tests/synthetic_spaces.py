"""Spaces with random parameters, and a slow reference implementation of search."""

import numpy as np

from comodal.spaces.hubness import ReferenceCentroids
from comodal.spaces.projection import Projection, ProjectionPart, Scaler
from comodal.spaces.space import Space

DIM = 6
WIDTHS = {"a": 9, "b": 12, "c": 5}


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def normalize_vectors(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def build_centroids(seed):
    return ReferenceCentroids(
        normalize_vectors(sample_normal(7, DIM, seed=seed) + 0.5), np.arange(1, 8, dtype=np.float32) / 28
    )


def build_random_space(views="ab", seed=0, hub_correction=True):
    projections = {}
    for name in views:
        width = WIDTHS[name]
        scaler = Scaler(sample_normal(width, seed=seed).astype(float), np.linspace(0.5, 2, width))
        projections[name] = Projection(
            scaler, (ProjectionPart(sample_normal(width, DIM, seed=seed), sample_normal(DIM, seed=seed)),)
        )
    reference = {name: build_centroids(seed + WIDTHS[name]) for name in views} if hub_correction else {}
    return Space(projections, {"method": "linear"}, reference)


def build_identity_space(width=DIM, views="ab", hub_correction=False):
    """Return a space whose projections are the identity, so that a test controls the vectors."""
    projections = dict.fromkeys(views, Projection(Scaler.identity(width), (ProjectionPart(),)))
    return Space(
        projections,
        {"method": "linear"},
        {name: build_centroids(ord(name)) for name in views if hub_correction},
    )


def build_projection_variants():
    centre, scale = sample_normal(9).astype(float) / 5, np.linspace(0.5, 2, 9)
    linear = ProjectionPart(sample_normal(9, DIM), sample_normal(DIM))
    kernel = ProjectionPart(
        sample_normal(8, 2), sample_normal(2), 0.6, sample_normal(9, 4) / 8, sample_normal(8, 4) / 3
    )
    return {
        "linear": Projection(Scaler(centre, scale), (linear,)),
        "power": Projection(Scaler(centre, scale, 0.7, True), (linear,)),
        "offset": Projection(Scaler(centre + 1e3 + 1e-3 / 3, scale * 1e3), (linear,)),
        "unscaled": Projection(Scaler(centre, scale), (ProjectionPart(sample_normal(9, DIM), length=None),)),
        "kernel/linear": Projection(
            Scaler(centre, scale, normalize=True), (ProjectionPart(sample_normal(9, 4), length=0.8), kernel)
        ),
        "identity": Projection(Scaler.identity(DIM), (ProjectionPart(length=None),)),
    }


def compute_reference_scores(space, source, queries, target, gallery, hub_correction=True):
    """Return cosines minus the hub penalty of Chowdhury et al., in float64."""
    left = normalize_vectors(space.transform(source, queries).astype(float))
    right = normalize_vectors(space.transform(target, gallery).astype(float))
    scores = left @ right.T
    if hub_correction and source != target and source in space.reference_centroids:
        reference = space.reference_centroids[source]
        means = np.average(
            np.exp(reference.sharpness * right @ reference.centroids.T), axis=1, weights=reference.weights
        )
        scores -= reference.strength * np.log(means) / reference.sharpness
    return scores


def select_reference_top_k(scores, ids, k):
    """Return each query's k best (id, score), where an id has the score of its best row."""
    results = []
    for row in scores:
        best = {}
        for name, score in zip(ids, row, strict=True):
            if not np.isnan(score):
                best[name] = max(score, best.get(name, -np.inf))
        results.append(sorted(best.items(), key=lambda pair: (-round(pair[1], 6), pair[0]))[:k])
    return results
