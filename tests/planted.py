"""Synthetic views with planted shared structure, and measurements of a space on them."""

import numpy as np


def make_views(item_count=400, widths=(20, 14), *, latent_dim=5, noise=0.3, nonlinear=False, test_count=150):
    """Return training and test views, named a, b, c..., that are noisy maps of the same latent points.

    With `nonlinear`, every view but the first maps the points' absolute values.
    """
    rng = np.random.default_rng(0)
    points = rng.standard_normal((item_count + test_count, latent_dim))
    train, test = {}, {}
    for name, width in zip("abcdef", widths, strict=False):
        signal = np.abs(points) if nonlinear and name != "a" else points
        vectors = signal @ rng.standard_normal((latent_dim, width))
        vectors += noise * rng.standard_normal(vectors.shape)
        train[name], test[name] = np.split(vectors.astype(np.float32), [item_count])
    return train, test


def measure_recall(space, views):
    return space.evaluate(views)["mean_recall"][-1]


def compute_cosines(space, views):
    return space.transform("a", views["a"]) @ space.transform("b", views["b"]).T
