"""Measure a graph's tags against the labels of test scenes, in bounded memory."""

from collections import Counter
from functools import partial

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from comodal.compute.sparse import divide_or_zero
from comodal.concepts.counting.counts import MIN_COUNT, Counts
from comodal.concepts.counting.indexing import index_labels
from comodal.concepts.tagging.count_model import build_presence_matrix
from comodal.concepts.tagging.tagger import Tagger
from comodal.errors import ComodalError
from comodal.io.inputs import ScenesLike, to_scenes
from comodal.progress import log, track_progress

OVERALL_LABEL = "(all)"
THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)
_LABEL_THRESHOLD = 0.5
_MIN_AVERAGED_SCENES = 5
# Average precision is computed from each label's histogram of log-odds.
_MAX_LOG_ODDS = 16
_BIN_COUNT_RANGE = (256, 4096)
_MAX_HISTOGRAM_SIZE = 1 << 21


def evaluate_tagging(
    counts: Counts, scenes: ScenesLike, *, min_count: int = MIN_COUNT, **read_options: object
) -> pl.DataFrame:
    """Return the quality of the tags of `scenes`, in percent. Scenes without text are skipped.

    The first rows, labelled "(all)", pool every label at each threshold. Their `average_precision` is the
    mean over the labels of five or more scenes. Then each label of `scenes` has a row, most frequent first.
    A label that the graph lacks is always missed.

    Columns:
        label, scenes: A label, and the number of scenes that have it.
        threshold, precision, recall: The minimum score of a tag, and the quality of those tags.
        coverage: The share of all scenes with such a tag.
        average_precision: The area under the precision-recall curve of all thresholds.
        precision_at_1: The share of labelled scenes whose best tag is right.
    """
    model = Tagger(counts, min_count)
    batches = to_scenes(scenes, single_pass=True, **read_options)
    learned_digests = {source.digest for source in counts.sources}
    for source in (source for shard in batches.shards for source in shard.sources()):
        if source.digest in learned_digests:
            log.warning(
                f"the graph learned from {source.name}, so these figures are higher than on new scenes"
            )
    tally = _Tally(model.labels)
    with track_progress("tagging", unit="scenes") as progress:
        for batch in batches:
            tally.add_batch(model, batch.filter(pl.col("texts").list.join("").str.strip_chars() != ""))
            progress.update(batch.height)
    if not tally.label_scene_counts:
        raise ComodalError(
            "no test scene has both labels and text; "
            "select a table's columns with --label-column and --text-column"
        )
    return tally.build_table()


class _Tally:
    """Running counts of right and wrong tags."""

    def __init__(self, labels: pl.Series) -> None:
        self.label_scene_counts: Counter[str] = Counter()
        self._labels = labels
        self._scene_count = self._labelled_count = self._top_hit_count = 0
        self._covered_counts = np.zeros(len(THRESHOLDS), np.int64)
        # The first axis of these two is 0 for a wrong tag and 1 for a right one.
        self._tag_counts = np.zeros((2, len(labels), len(THRESHOLDS)), np.int64)
        bin_count = np.clip(_MAX_HISTOGRAM_SIZE // len(labels), *_BIN_COUNT_RANGE)
        self._histograms = np.zeros((2, len(labels), bin_count), np.int64)

    def add_batch(self, model: Tagger, batch: pl.DataFrame) -> None:
        labels = index_labels(batch["labels"])
        scene_counts = build_presence_matrix(labels, labels.names).sum(axis=0)
        self.label_scene_counts.update(dict(zip(labels.names, scene_counts.tolist(), strict=True)))
        self._scene_count += batch.height
        self._labelled_count += np.count_nonzero(np.diff(labels.offsets))
        attach_targets = partial(_attach_targets, build_presence_matrix(labels, self._labels))
        for probabilities, targets in model.map_probabilities(attach_targets, batch["texts"]):
            self._add_block(probabilities, targets)

    def _add_block(self, probabilities: np.ndarray, targets: np.ndarray) -> None:
        self._top_hit_count += targets[np.arange(len(targets)), probabilities.argmax(axis=1)].sum()
        for index, threshold in enumerate(THRESHOLDS):
            is_tag = probabilities >= threshold
            self._covered_counts[index] += is_tag.any(axis=1).sum()
            self._tag_counts[:, :, index] += (is_tag & ~targets).sum(axis=0), (is_tag & targets).sum(axis=0)
        _, label_count, bin_count = self._histograms.shape
        with np.errstate(divide="ignore"):
            log_odds = np.log(probabilities / (1 - probabilities))
        bins = np.clip((0.5 - log_odds / (2 * _MAX_LOG_ODDS)) * bin_count, 0, bin_count - 1).astype(np.int64)
        cells = (targets * label_count + np.arange(label_count)) * bin_count + bins
        np.add.at(self._histograms.reshape(-1), cells.ravel(), 1)

    def build_table(self) -> pl.DataFrame:
        hit_counts, tag_counts = self._tag_counts[1], self._tag_counts.sum(axis=0)
        precisions = divide_or_zero(
            self._histograms[1].cumsum(axis=1), self._histograms.sum(axis=0).cumsum(axis=1)
        )
        index = THRESHOLDS.index(_LABEL_THRESHOLD)
        known = pl.DataFrame(
            {
                "label": self._labels,
                "hits": hit_counts[:, index],
                "tags": tag_counts[:, index],
                "precision_sum": (precisions * self._histograms[1]).sum(axis=1),
            }
        )
        by_label = (
            pl.DataFrame(list(self.label_scene_counts.items()), ["label", "scenes"], orient="row")
            .join(known, "label", "left")
            .fill_null(0)
            .sort("scenes", "label", descending=[True, False])
            .with_columns(
                threshold=_LABEL_THRESHOLD,
                positives="scenes",
                covered="tags",
                average_precision=pl.col("precision_sum") / pl.col("scenes"),
            )
        )
        is_averaged = pl.col("scenes") >= min(_MIN_AVERAGED_SCENES, by_label["scenes"][0])
        overall = pl.DataFrame(
            {
                "label": OVERALL_LABEL,
                "scenes": self._scene_count,
                "threshold": THRESHOLDS,
                "hits": hit_counts.sum(axis=0),
                "tags": tag_counts.sum(axis=0),
                "positives": self.label_scene_counts.total(),
                "covered": self._covered_counts,
                "average_precision": by_label.filter(is_averaged)["average_precision"].mean(),
                "precision_at_1": self._top_hit_count / self._labelled_count,
            }
        )
        return pl.concat([overall, by_label], how="diagonal_relaxed").select(
            "label",
            "scenes",
            "threshold",
            precision=(100 * pl.col("hits") / pl.col("tags")).fill_nan(None),
            recall=100 * pl.col("hits") / pl.col("positives"),
            coverage=100 * pl.col("covered") / self._scene_count,
            average_precision=100 * pl.col("average_precision"),
            precision_at_1=100 * pl.col("precision_at_1"),
        )


def _attach_targets(
    presence: csr_array, rows: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return probabilities, presence[rows].toarray()
