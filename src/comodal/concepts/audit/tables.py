"""An audit's tables: a row for each scene, a row for each suggested fix, and totals by label."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.compute.top_k import rank_within_rows
from comodal.concepts.audit.calibration import Candidates
from comodal.concepts.audit.error_model import Posterior
from comodal.concepts.curation.fix_table import MAX_FIX_TEXT_LENGTH, TEXT_SEPARATOR

AUDIT_SCHEMA = pl.Schema(
    {
        "id": pl.String(),
        "suspicion": pl.Float64(),
        "flagged": pl.Boolean(),
        "labels": pl.List(pl.String),
        "missing_labels": pl.List(pl.String),
        "unsupported_labels": pl.List(pl.String),
        "evidence": pl.List(pl.String),
        "text": pl.String(),
    }
)
FIX_SCHEMA = pl.Schema(
    dict.fromkeys(["id", "action", "label", "new_label"], pl.String())
    | {"score": pl.Float64()}
    | dict.fromkeys(["evidence", "text", "accept"], pl.String())
)
# A scene's row lists the errors with this probability. It is also the default `min_score` of the fixes.
MIN_LISTED_SCORE = 0.1
SCENE_TEXT = pl.col("texts").list.join(TEXT_SEPARATOR)
_SUGGESTION_COUNT = 3
# A removal and an addition become one replacement if both together keep this fraction of either's score.
_MIN_REPLACEMENT_FRACTION = 0.75
_MIN_EVIDENCE_COUPLING = 1.0
_DECIMALS = 6


class ScoredBlock(NamedTuple):
    """Some scenes and their scores.

    Attributes:
        scenes: Rows from `read_keyed_scenes`.
        is_judged: False for a scene that is not labelled yet, and only gets suggestions.
        label_names: What `candidates.labels` index.
        explain: Maps candidates' indices to lists: `words`, then each view's nearest scenes with the label.
    """

    scenes: pl.DataFrame
    is_judged: np.ndarray
    label_names: pl.Series
    candidates: Candidates
    posterior: Posterior
    explain: Callable[[np.ndarray], pl.DataFrame]

    def get_errors(self) -> np.ndarray:
        """Return the probability that each candidate is wrong if it is present, and otherwise missing."""
        is_judged = self.is_judged[self.candidates.rows]
        return np.where(is_judged, self.posterior.errors, self.posterior.marginals)

    def get_names(self, indices: np.ndarray) -> pl.Series:
        return self.label_names.gather(self.candidates.labels[indices])


def _select_best(groups: np.ndarray, values: np.ndarray, mask: np.ndarray, count: int) -> np.ndarray:
    """Return the indices in `mask` of the `count` highest `values` in each of `groups`, best first."""
    indices = np.flatnonzero(mask)
    indices = indices[np.lexsort((-values[indices], groups[indices]))]
    return indices[rank_within_rows(groups[indices]) <= count]


def group_values(rows: np.ndarray | pl.Series, values: pl.Series, row_count: int) -> pl.Series:
    """Return `row_count` lists, which hold `values` in their order, grouped by `rows`."""
    entries = pl.DataFrame({"row": pl.Series(rows).cast(pl.Int64), "value": values})
    all_rows = pl.DataFrame({"row": np.arange(row_count)})
    groups = all_rows.join(entries.group_by("row").agg("value"), "row", "left", maintain_order="left")
    return groups["value"].fill_null([])


def list_findings(block: ScoredBlock) -> pl.DataFrame:
    """Return each scene's index, suspicion, missing_labels, unsupported_labels and evidence."""
    rows, is_present, errors = block.candidates.rows, block.candidates.is_present, block.get_errors()
    missing, unsupported = (
        _select_best(rows, errors, (errors >= MIN_LISTED_SCORE) & mask, len(rows))
        for mask in (~is_present, is_present)
    )
    words = block.explain(missing).select("words", row=rows[missing]).explode("words", empty_as_null=False)
    suspicions = np.where(block.is_judged, block.posterior.suspicions.round(_DECIMALS), np.nan)
    scene_count = block.scenes.height
    return block.scenes.select(
        "scene",
        suspicion=pl.Series(suspicions, nan_to_null=True),
        missing_labels=group_values(rows[missing], block.get_names(missing), scene_count),
        unsupported_labels=group_values(rows[unsupported], block.get_names(unsupported), scene_count),
        evidence=group_values(words["row"], words["words"], scene_count).list.unique(maintain_order=True),
    )


def build_scene_table(scenes: pl.DataFrame, findings: list[pl.DataFrame], threshold: float) -> pl.DataFrame:
    """Return a row of `AUDIT_SCHEMA` for each of `scenes`, some of which have `findings`."""
    no_findings = AUDIT_SCHEMA.to_frame().drop("id", "flagged", "labels", "text")
    all_findings = pl.concat([scenes.select("scene").clear(), no_findings, *findings], how="diagonal")
    table = scenes.join(all_findings, "scene", "left", maintain_order="left").with_columns(
        pl.col("missing_labels", "unsupported_labels", "evidence").fill_null([]),
        flagged=(pl.col("suspicion") >= threshold).fill_null(False),
        text=SCENE_TEXT,
    )
    return table.select(*AUDIT_SCHEMA, pl.col("^file$"))


def build_fix_table(block: ScoredBlock, min_score: float, *, is_single_label: bool) -> pl.DataFrame:
    """Return rows of `FIX_SCHEMA` for each scene's labels and its likeliest others, from `min_score`."""
    posterior, errors = block.posterior, block.get_errors()
    rows, is_present = block.candidates.rows, block.candidates.is_present
    is_listed = is_present.copy()
    is_listed[_select_best(rows, errors, ~is_present, _SUGGESTION_COUNT)] = True

    old, new, pair_scores = posterior.old, posterior.new, posterior.replacements
    is_joint = pair_scores >= _MIN_REPLACEMENT_FRACTION * np.maximum(errors[old], errors[new])
    is_replacement = np.zeros(len(old), bool)
    is_replacement[_select_best(rows[old], pair_scores, is_joint & is_listed[new], 1)] = True
    if is_single_label:
        is_replacement |= is_listed[new] & (block.candidates.sum_by_scene(is_present) == 1)[rows[old]]
    old, new, pair_scores = old[is_replacement], new[is_replacement], pair_scores[is_replacement]
    is_listed[old] = is_listed[new] = False
    toggled = np.flatnonzero(is_listed)

    # The evidence against a label is that for the scene's likeliest other label.
    likeliest = _select_best(rows, posterior.marginals, np.ones(len(rows), bool), 2)
    first_positions = np.searchsorted(rows[likeliest], rows[toggled])
    second_positions = np.searchsorted(rows[likeliest], rows[toggled], "right") - 1
    is_likeliest = likeliest[first_positions] == toggled
    competitors = likeliest[np.where(is_likeliest, second_positions, first_positions)]
    fixes = pl.DataFrame(
        {
            "action": np.append(np.where(is_present[toggled], "remove", "add"), np.full(len(old), "replace")),
            "subject": np.append(toggled, old),
            "supported": np.append(np.where(is_present[toggled], competitors, toggled), new),
            "score": np.append(errors[toggled], pair_scores).round(_DECIMALS),
        }
    ).filter(pl.col("score") >= min_score)

    subjects, supported = fixes["subject"].to_numpy(), fixes["supported"].to_numpy()
    supported_names = pl.lit(block.get_names(supported))
    reasons = pl.lit(_describe_evidence(block, supported, subjects))
    table = block.scenes[rows[subjects]].hstack(fixes)
    table = table.with_columns(
        label=block.get_names(subjects),
        new_label=pl.when(action="replace").then(supported_names),
        evidence=pl.when(action="remove")
        .then(pl.concat_str("looks like " + supported_names, reasons, separator=": ", ignore_nulls=True))
        .otherwise(reasons.fill_null("no single word")),
        text=SCENE_TEXT.str.head(MAX_FIX_TEXT_LENGTH),
        accept=pl.lit(None, pl.String),
    )
    return table.select(*FIX_SCHEMA, pl.col("^file$"))


def _describe_evidence(block: ScoredBlock, indices: np.ndarray, subjects: np.ndarray) -> pl.Series:
    """Return "word, word; usually with LABEL; VIEW is near ID, ID" for the candidates `indices`.

    A part without evidence is left out, and so is LABEL if it is the one that the fix changes, in `subjects`.
    """
    posterior = block.posterior
    is_kept = posterior.errors[posterior.old] < 0.5
    pairs = _select_best(
        posterior.new, posterior.couplings, is_kept & (posterior.couplings > _MIN_EVIDENCE_COUPLING), 1
    )
    companions = pl.Series(indices).replace_strict(
        posterior.new[pairs], block.get_names(posterior.old[pairs]), default=None, return_dtype=pl.String
    )
    companions = companions.set(companions.eq_missing(block.get_names(subjects)), None)
    words, *neighbours = (lists.list.join(", ").replace("", None) for lists in block.explain(indices))
    parts = [words, "usually with " + companions, *(ids.name + ids for ids in neighbours)]
    return pl.select(pl.concat_str(parts, separator="; ", ignore_nulls=True).replace("", None)).to_series()


class AuditSummary:
    """Running totals over the batches of an audit, overall and by label."""

    def __init__(self) -> None:
        self.scene_count = self.flagged_count = self.unscored_count = 0
        self._label_totals = pl.DataFrame(schema={"label": pl.String})

    def add(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Add `batch` to the totals, and return it unchanged, for use in `map`."""
        self.scene_count += batch.height
        self.flagged_count += int(batch["flagged"].sum())
        self.unscored_count += batch["suspicion"].null_count()
        scored = batch.drop_nulls("suspicion")
        label_lists = {
            "scenes": scored["labels"],
            "flagged": scored.filter("flagged")["labels"],
            "missing": scored["missing_labels"],
            "unsupported": scored["unsupported_labels"],
        }
        totals = [self._label_totals]
        for column, lists in label_lists.items():
            labels = lists.explode(empty_as_null=False).to_frame("label")
            totals.append(labels.group_by("label").agg(pl.len().cast(pl.Int64).alias(column)))
        self._label_totals = pl.concat(totals, how="diagonal").group_by("label").sum()
        return batch

    def build_table(self) -> pl.DataFrame:
        """Return the table that `summarize` describes, for the batches so far."""
        error_count = pl.col("missing") + pl.col("unsupported")
        return self._label_totals.sort(error_count, "label", descending=[True, False])


def summarize(audited: pl.DataFrame) -> pl.DataFrame:
    """Count an audit's scored scenes by label, starting with the label that has the most suspected errors.

    The columns count the scenes that have the label, those of them that are flagged, those where it seems
    missing, and those where it seems unsupported.
    """
    summary = AuditSummary()
    summary.add(audited)
    return summary.build_table()
