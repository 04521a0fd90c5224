"""Run an audit: sample the scenes, fit the predictors and the error model, and score every scene."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from comodal.compute.arrays import split_range
from comodal.compute.threads import map_in_threads
from comodal.concepts.audit.calibration import Candidates, select_candidates
from comodal.concepts.audit.error_model import ErrorModel
from comodal.concepts.audit.predictors import Prediction, TextPredictor, VectorPredictor
from comodal.concepts.audit.sampling import (
    HAS_LABELS,
    Sample,
    SceneVectors,
    draw_sample,
    match_views,
    read_keyed_scenes,
)
from comodal.concepts.audit.tables import (
    FIX_SCHEMA,
    MIN_LISTED_SCORE,
    ScoredBlock,
    build_fix_table,
    build_scene_table,
    group_values,
    list_findings,
)
from comodal.concepts.counting.indexing import index_lists
from comodal.concepts.counting.tokenizers import check_tokenizer
from comodal.concepts.tagging.features import FeatureMatrix, find_names
from comodal.errors import ComodalError
from comodal.io.external_sort import sort_batches
from comodal.io.inputs import ScenesLike, ViewsLike, to_scenes, to_views
from comodal.io.spill import SpillStore

_SCORES_PER_BLOCK = 1 << 20
_MAX_CALIBRATION_SCENES, _MAX_CALIBRATION_LABELS = 12_000, 60_000
_MAX_UNSORTED_BYTES = 1 << 26

type Features = tuple[FeatureMatrix, list[np.ndarray]]


class AuditTables(NamedTuple):
    """The batches of `audit`'s table and of `suggest_fixes`'s. Each is sorted when it is first read."""

    scenes: Iterator[pl.DataFrame]
    fixes: Iterator[pl.DataFrame]


def audit(scenes: ScenesLike, **options: Any) -> pl.DataFrame:
    """Return the batches of `audit_batches` as one table."""
    return pl.concat(audit_batches(scenes, **options))


def audit_batches(scenes: ScenesLike, **options: Any) -> Iterator[pl.DataFrame]:
    """Yield every scene, the most suspicious first. `options` are those of `run_audit`.

    The columns are id; suspicion, the probability that its labels have an error, or null if it cannot be
    scored; flagged; labels; missing_labels and unsupported_labels, the likeliest errors first; evidence, the
    words that imply the missing labels; text; and for several inputs, file. A repeated scene has one row.
    """
    with run_audit(scenes, min_score=None, **options) as tables:
        yield from tables.scenes


def suggest_fixes(
    scenes: ScenesLike,
    *,
    views: ViewsLike | None = None,
    min_score: float = MIN_LISTED_SCORE,
    fully_labelled: bool = False,
    tokenizer: str = "default",
    **read_options: Any,
) -> pl.DataFrame:
    """Return labels to add, remove or replace, the likeliest fix first. `fix` applies the accepted rows.

    The columns are id; action; label; new_label, for a replacement; score, the probability that the fix is
    right; evidence; text; accept, which is empty; and for several inputs, file.

    Args:
        scenes: Paths, a frame, dicts, or the result of `read_scenes`.
        views: Vectors of the scenes by name, as further evidence. Rows match by id, or else by position.
        min_score: Leave out less likely fixes. At 0, a scene's labels and three others all have rows.
        fully_labelled: Take a scene without labels as one to which none applies, however many there are.
        tokenizer: As for `ConceptGraph`.
        read_options: The fields of `SceneReadOptions`.
    """
    with run_audit(
        scenes,
        views=views,
        min_score=min_score,
        fully_labelled=fully_labelled,
        tokenizer=tokenizer,
        **read_options,
    ) as tables:
        return pl.concat(tables.fixes)


@contextmanager
def run_audit(
    scenes: ScenesLike,
    *,
    views: ViewsLike | None = None,
    threshold: float = 0.5,
    min_score: float | None = MIN_LISTED_SCORE,
    fully_labelled: bool = False,
    tokenizer: str = "default",
    **read_options: Any,
) -> Iterator[AuditTables]:
    """Score `scenes` once for both tables, which spill to disk if they are large.

    A scene is flagged from a suspicion of `threshold`. If `min_score` is None, there are no fixes. The other
    arguments are those of `suggest_fixes`.
    """
    for name, value in {"threshold": threshold, "min_score": min_score or 0}.items():
        if not 0 <= value <= 1:
            raise ComodalError(f"{name} must be from 0 to 1, got {value}")
    check_tokenizer(tokenizer)
    opened_scenes = to_scenes(scenes, single_pass=False, **read_options)
    vectors = match_views(opened_scenes, {} if views is None else to_views(views))
    batches = read_keyed_scenes(opened_scenes, vectors, "learning", log_repeats=True)
    sample = draw_sample(batches, fully_labelled=fully_labelled)
    auditor = _Auditor(sample, vectors, tokenizer)
    with SpillStore(_MAX_UNSORTED_BYTES) as store:
        scene_parts, fix_parts = [], []
        for batch in read_keyed_scenes(opened_scenes, vectors, "auditing"):
            scene_table, fix_table = auditor.build_tables(batch, threshold, min_score)
            scene_parts.append(store.add(scene_table))
            fix_parts.append(store.add(fix_table))
        del auditor, sample
        fix_order = {"score": True, "id": False, "label": False, "new_label": False}
        yield AuditTables(
            sort_batches((part.collect() for part in scene_parts), {"suspicion": True, "id": False}),
            sort_batches((part.collect() for part in fix_parts), fix_order),
        )


class _Auditor:
    """The models that are fitted to a sample. They score a scene without the sampled scenes of its fold."""

    def __init__(self, sample: Sample, vectors: Sequence[SceneVectors], tokenizer: str) -> None:
        self._sample = sample
        presence = self._build_presence(sample.scenes)
        self._text_predictor = TextPredictor(sample.scenes, presence, tokenizer)
        self._fold_count = self._text_predictor.fold_count
        self._vector_predictors = [
            VectorPredictor(scene_vectors, sample.scenes, presence, self._fold_count, sample.scene_count)
            for scene_vectors in vectors
        ]
        folds = sample.scenes["key"].to_numpy() % self._fold_count
        self._training_counts = np.array([(folds != fold) @ presence for fold in range(self._fold_count)])
        self._scored_folds = np.flatnonzero(self._training_counts.any(axis=1)).tolist()
        row_count = min(np.searchsorted(presence.indptr, _MAX_CALIBRATION_LABELS), _MAX_CALIBRATION_SCENES)
        self._error_model = self._fit_error_model(sample.scenes[:row_count], presence[:row_count])

    def _fit_error_model(self, scenes: pl.DataFrame, presence: csr_array) -> ErrorModel | None:
        """Fit to the first `scenes` of the sample. Return None if none of them can be scored."""
        features = self._text_predictor.training_features, self._extract_vectors(scenes)
        rng = np.random.default_rng(0)
        observed, shuffled = [], []
        for fold, rows in self._split_blocks(scenes):
            predictions = self._predict(features, fold, rows)
            observed.append(select_candidates(predictions, presence[rows], fold, rng))
            other_rows = (rows + scenes.height // 2) % scenes.height
            shuffled.append(select_candidates(predictions, presence[other_rows], fold))
        if not observed:
            return None
        return ErrorModel(
            Candidates.concatenate(observed),
            Candidates.concatenate(shuffled),
            (self._sample.label_counts + 0.5) / (self._sample.scene_count + 1),
            self._training_counts,
            is_single_label=self._sample.is_single_label,
        )

    def build_tables(
        self, batch: pl.DataFrame, threshold: float, min_score: float | None
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the unsorted rows of both tables for a batch from `read_keyed_scenes`."""
        scenes = batch.drop_nulls("key")
        findings: list[pl.DataFrame] = []
        fixes = [FIX_SCHEMA.to_frame(), batch.select(pl.col("^file$")).clear()]
        if self._error_model and scenes.height:
            features = self._text_predictor.extract_features(scenes), self._extract_vectors(scenes)
            score_block = partial(self._score_block, self._error_model, scenes, features)
            for block in map_in_threads(score_block, self._split_blocks(scenes), min_tasks=3):
                findings.append(list_findings(block))
                if min_score is not None:
                    fixes.append(
                        build_fix_table(block, min_score, is_single_label=self._sample.is_single_label)
                    )
        return build_scene_table(batch, findings, threshold), pl.concat(fixes, how="diagonal", rechunk=True)

    def _build_presence(self, scenes: pl.DataFrame) -> csr_array:
        """Return 1 where a scene has a label, as float32 of shape (scenes, labels)."""
        labels = index_lists(scenes["labels"])
        columns = find_names(self._sample.labels, labels.names)[labels.indices]
        shape = scenes.height, len(self._sample.labels)
        return csr_array((np.ones(len(columns), np.float32), columns, labels.offsets), shape).sorted_indices()

    def _extract_vectors(self, scenes: pl.DataFrame) -> list[np.ndarray]:
        return [predictor.extract_features(scenes) for predictor in self._vector_predictors]

    def _split_blocks(self, scenes: pl.DataFrame) -> list[tuple[int, np.ndarray]]:
        """Return the fold and the row indices of each block of scenes that are scored together."""
        folds = scenes["key"].to_numpy() % self._fold_count
        block_size = max(1, _SCORES_PER_BLOCK // len(self._sample.labels))
        rows_by_fold = {fold: np.flatnonzero(folds == fold) for fold in self._scored_folds}
        return [
            (fold, rows[block])
            for fold, rows in rows_by_fold.items()
            for block in split_range(len(rows), block_size)
        ]

    def _predict(self, features: Features, fold: int, rows: np.ndarray) -> list[Prediction]:
        text_features, all_vectors = features
        predictions = [self._text_predictor.predict(text_features[rows], fold)]
        for predictor, vectors in zip(self._vector_predictors, all_vectors, strict=True):
            predictions.append(predictor.predict(vectors[rows], fold))
        return predictions

    def _score_block(
        self, model: ErrorModel, all_scenes: pl.DataFrame, features: Features, block: tuple[int, np.ndarray]
    ) -> ScoredBlock:
        fold, rows = block
        scenes, predictions = all_scenes[rows], self._predict(features, fold, rows)
        candidates = select_candidates(predictions, self._build_presence(scenes), fold)
        explain = partial(self._explain, candidates, [prediction.support for prediction in predictions], fold)
        is_judged = scenes.select(HAS_LABELS | self._sample.scores_unlabelled).to_series().to_numpy()
        return ScoredBlock(
            scenes, is_judged, self._sample.labels, candidates, model.compute_posterior(candidates), explain
        )

    def _explain(
        self, candidates: Candidates, supports: list[csr_array], fold: int, indices: np.ndarray
    ) -> pl.DataFrame:
        """Return the evidence for `candidates[indices]`, as `ScoredBlock.explain` describes it."""
        predictors: dict[str, TextPredictor | VectorPredictor] = {"words": self._text_predictor}
        predictors |= {f"{predictor.name} is near ": predictor for predictor in self._vector_predictors}
        columns = {}
        for (name, predictor), support in zip(predictors.items(), supports, strict=True):
            entries = predictor.explain(support[candidates.rows[indices]], candidates.labels[indices], fold)
            columns[name] = group_values(entries["row"], entries["name"], len(indices))
        return pl.DataFrame(columns)
