"""A graph's tagger: the count model for every label, refined by the classifier if the graph has one."""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from comodal.compute.arrays import split_range
from comodal.compute.threads import map_in_threads
from comodal.concepts.counting.counts import MIN_COUNT, Counts
from comodal.concepts.tagging.classifier import Classifier
from comodal.concepts.tagging.count_model import CountModel
from comodal.concepts.tagging.training import get_tagger_arrays, select_arrays
from comodal.errors import ComodalError

_PROBABILITIES_PER_BLOCK = 1 << 18


class Tagger:
    """Gives the probability of each of a graph's labels, from a scene's texts.

    The tagger of the default `min_count` is read from the graph's file. A lower one is trained again from
    the state, and a higher one drops the rarer words and features.
    """

    def __init__(self, counts: Counts, min_count: int = MIN_COUNT) -> None:
        counts = counts.select_counts(min_count)
        if not counts.label_texts.any():
            raise ComodalError("no scene in this graph has both labels and text; learn from some that do")
        arrays = get_tagger_arrays(counts, min(min_count, MIN_COUNT))
        count_arrays = select_arrays(arrays, "count_model.") if min_count <= MIN_COUNT else {}
        self._count_model = CountModel(counts, min_count, count_arrays)
        self.labels = self._count_model.labels
        self.classifier = None
        if classifier_arrays := select_arrays(arrays, "classifier."):
            self.classifier = Classifier.unpack(classifier_arrays).drop_rare_features(min_count)

    def map_probabilities[T](
        self, function: Callable[[np.ndarray, np.ndarray], T], texts: pl.Series
    ) -> Iterator[T]:
        """Yield `function(rows, probabilities)` for blocks of the scenes that have a known word, in threads.

        `rows` index `texts`, which has a list of strings for each scene. `probabilities` is (rows, labels).
        """
        word_features, unknown_fractions = self._count_model.extract_features(texts)
        features = self.classifier.vocabulary.transform(texts) if self.classifier else None
        known_rows = np.flatnonzero(np.diff(word_features.indptr))
        priors = self._count_model.priors

        def predict_block(row_slice: slice) -> T:
            rows = known_rows[row_slice]
            probabilities = self._count_model.predict_probabilities(word_features[rows])
            if self.classifier and features:
                block = features[rows].drop_unused_terms()
                self.classifier.refine_probabilities(probabilities, priors, block, unknown_fractions[rows])
            probabilities[:, priors == 0] = 0  # these labels never had a text
            return function(rows, probabilities)

        block_size = max(1, _PROBABILITIES_PER_BLOCK // len(self.labels))
        return map_in_threads(predict_block, list(split_range(len(known_rows), block_size)), min_tasks=3)
