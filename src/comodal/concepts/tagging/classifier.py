"""The trained part of a tagger, and its arrays in a model file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from comodal.compute.sparse import divide_or_zero
from comodal.concepts.tagging.calibration import Evidence, compute_probabilities
from comodal.concepts.tagging.features import FeatureMatrix, Vocabulary
from comodal.concepts.tagging.linear_model import LinearModel
from comodal.storage import pack_strings, unpack_strings

# A fraction of unknown words that exceeds `max_unknown_fraction` by this much divides the scores by e.
_OFF_TOPIC_SCALE = 0.15
_MAX_INT8 = 127


@dataclass(frozen=True)
class Classifier:
    """Linear SVMs for some of a graph's labels, and their calibration.

    Attributes:
        labels: The indices of those labels in the graph.
        vocabulary: The features.
        model: The SVMs.
        coefficients: Those of `calibration.compute_probabilities`.
        is_single_label: Whether the graph's scenes have at most one label each.
        max_unknown_fraction: Few texts on the graph's topics have a higher fraction of unknown words.
    """

    labels: np.ndarray
    vocabulary: Vocabulary
    model: LinearModel
    coefficients: np.ndarray
    is_single_label: bool
    max_unknown_fraction: float

    def refine_probabilities(
        self,
        probabilities: np.ndarray,
        priors: np.ndarray,
        features: FeatureMatrix,
        unknown_fractions: np.ndarray,
    ) -> None:
        """Update the count model's `probabilities` (scenes, all labels) in place."""
        columns = slice(None) if len(self.labels) == len(priors) else self.labels  # a slice copies nothing
        evidence = Evidence(self.model.compute_scores(features), probabilities[:, columns], priors[columns])
        probabilities[:, columns] = compute_probabilities(evidence, self.coefficients)
        if self.is_single_label:
            probabilities /= np.maximum(probabilities.sum(axis=1, keepdims=True), 1)
        excesses = np.maximum(unknown_fractions - self.max_unknown_fraction, 0)
        probabilities *= np.exp(-((excesses / _OFF_TOPIC_SCALE) ** 2))[:, None]

    def drop_rare_features(self, min_scenes: int) -> Self:
        """Return a copy that gives no weight to the features of fewer than `min_scenes` training scenes."""
        is_frequent = self.vocabulary.scene_counts >= min_scenes
        return replace(self, model=self.model._replace(weights=self.model.weights * is_frequent[:, None]))

    def pack(self) -> dict[str, np.ndarray]:
        """Return the arrays of a model file. A weight takes one byte."""
        scales = np.abs(self.model.weights).max(axis=0, initial=0) / _MAX_INT8
        return {
            "labels": self.labels,
            "words": pack_strings(self.vocabulary.words.to_list()),
            "ngrams": pack_strings(self.vocabulary.ngrams.to_list()),
            "pairs": self.vocabulary.pairs,
            "scene_counts": self.vocabulary.scene_counts.astype(np.int32),
            "weights": np.rint(divide_or_zero(self.model.weights, scales)).astype(np.int8),
            "scales": scales,
            "intercepts": self.model.intercepts,
            "coefficients": self.coefficients,
            "scalars": np.array(
                [self.vocabulary.scene_count, self.is_single_label, self.max_unknown_fraction]
            ),
        }

    @classmethod
    def unpack(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        scene_count, is_single_label, max_unknown_fraction = arrays["scalars"].tolist()
        words, ngrams = (
            pl.Series(unpack_strings(arrays[name]), dtype=pl.String) for name in ("words", "ngrams")
        )
        return cls(
            arrays["labels"],
            Vocabulary(words, ngrams, arrays["pairs"], arrays["scene_counts"], int(scene_count)),
            LinearModel(arrays["weights"] * arrays["scales"], arrays["intercepts"]),
            arrays["coefficients"],
            bool(is_single_label),
            max_unknown_fraction,
        )
