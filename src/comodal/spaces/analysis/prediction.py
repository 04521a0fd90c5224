"""Predicting one view's columns from other views, with the regressions that the fit recorded.

Each source view has its own ridge regression, from its principal components. An item's prediction is the
non-negative combination of its sources' that had the least held-out error.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.compute.arrays import Matrix
from comodal.data.view_writer import write_view
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.table_writer import write_table
from comodal.outputs import OutputFile
from comodal.progress import log
from comodal.spaces.analysis.items import Items
from comodal.spaces.covariates import build_design
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.projection import Scaler

_WEIGHT_ITERATIONS = 100
_MIN_RELATIVE_DEPTH = 0.01


class Prediction(NamedTuple):
    """The result of `predict`.

    Attributes:
        values: the column id, if the items have ids, and the predicted view's columns.
        scores: the columns feature and r2, the held-out R² of the fit for items that have every source.
    """

    values: pl.DataFrame
    scores: pl.DataFrame


class Components(NamedTuple):
    """A source view's principal components: (rows * scale) @ basis - offset. The names are stored keys.

    The first component is a constant, for the intercept.
    """

    scale: np.ndarray
    basis: np.ndarray
    offset: np.ndarray

    def __call__(self, rows: Matrix, log_depths: np.ndarray | None) -> np.ndarray:
        """Return the components of scaled `rows`, with any result of `compute_log_depths` as the second."""
        values = rows @ (self.scale[:, None] * self.basis) - self.offset
        return values if log_depths is None else np.insert(values, 1, log_depths, axis=1)


def compute_log_depths(scaler: Scaler, rows: Matrix) -> np.ndarray | None:
    """Return the logarithm of each row's relative total if `rows` are counts, whose scaler discards it."""
    if scaler.counts is None:
        return None
    totals = np.asarray(rows.sum(axis=1, dtype=np.float64)).ravel()
    return np.log(np.maximum(totals / scaler.counts.total, _MIN_RELATIVE_DEPTH))


def get_source_scaler(space: FittedSpace, view: str) -> Scaler:
    """Return a view's scaler without its row normalisation, which discards predictive magnitudes.

    Counts and sparse views keep it, since their magnitudes are mostly depths or lengths. So does a view
    whose covariates were regressed out after it.
    """
    scaler = space.projections[view].scaler
    if scaler.counts is not None or not scaler.centre.any() or view in space.covariates:
        return scaler
    return replace(scaler, power=1.0, normalize=False)


def has_additive_covariates(space: FittedSpace, view: str) -> bool:
    """Return whether a view has covariates whose effects add to its values in their own units."""
    return view in space.covariates and not space.projections[view].scaler.normalize


def list_features(space: FittedSpace, view: str) -> list[str]:
    """Return a view's column names or, without any, their numbers from 1."""
    return list(space.columns.get(view) or map(str, range(1, space.projections[view].width + 1)))


@dataclass(frozen=True, eq=False)
class Predictor:
    """Predicts the view `target` of `items`. `arrays` holds that view's entry of `space.statistics`."""

    space: FittedSpace
    items: Items
    target: str
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def open(cls, space: FittedSpace, items: Items, target: str) -> Predictor:
        if target not in space.views:
            raise UnknownNameError("view", target, space.views)
        if target in items.views:
            raise ComodalError(f"{target!r} is the view to predict; give only the other views")
        arrays = space.statistics.get(target, {})
        if "products" not in arrays:
            raise ComodalError(
                f"this space records no regression for {target!r}; fit it again, from pairs and all at once"
            )
        for name, view in items.views.items():
            if view.stored_format is not None:
                raise ComodalError(f"{view.data.name} is already transformed; give the view's own columns")
            if f"coefficients{space.views.index(name)}" not in arrays:
                raise ComodalError(
                    f"too few training items had both {name!r} and {target!r} for a regression; omit {name!r}"
                )
        if target in space.covariates and not has_additive_covariates(space, target):
            log.warning(
                f"the prediction omits the covariates' effects on {target!r}, whose rows are normalised, "
                "so it is for average covariates"
            )
        return cls(space, items, target, arrays)

    def _combine_sources(self, sources: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights (sources,) with the least held-out error, and each feature's R² under them."""
        indices = [self.space.views.index(source) for source in sources]
        products = self.arrays["products"][indices]
        gram, covariances = products[:, indices], products[:, self.space.views.index(self.target)]
        weights = np.ones(len(sources))
        if len(sources) > 1:  # non-negative least squares, by coordinate descent
            mean_gram, mean_covariances = gram.mean(axis=-1), covariances.mean(axis=-1)
            for index in np.tile(np.argsort(mean_covariances), _WEIGHT_ITERATIONS):
                gradient = mean_gram[index] @ weights - mean_covariances[index]
                weights[index] = np.clip(weights[index] - gradient / (mean_gram[index, index] + 1e-6), 0, 1)
        return weights, 2 * weights @ covariances - np.einsum("s,t,stf->f", weights, weights, gram)

    def compute_scores(self) -> pl.DataFrame:
        _, scores = self._combine_sources(list(self.items.views))
        scores = np.where(self.arrays["deviations"] > 0, scores.clip(max=1), np.nan)
        table = pl.DataFrame({"feature": list_features(self.space, self.target), "r2": scores})
        return table.fill_nan(None)

    def _compute_components(self, view: ProjectedView, rows: np.ndarray) -> np.ndarray:
        components = Components(*(self.space.statistics[view.name][key] for key in Components._fields))
        block, is_present = view.data.read_rows(rows)
        scaler = get_source_scaler(self.space, view.name)
        values = components(scaler(block, view.data.compute_offsets(rows)), compute_log_depths(scaler, block))
        return np.where(is_present[:, None], values, np.nan)

    def _compute_covariate_effects(self, block: np.ndarray) -> np.ndarray:
        """Return the effects (items, features) on the target of the covariates that came with the sources."""
        model = self.space.covariates[self.target]

        def build_terms(view: ProjectedView, rows: np.ndarray) -> np.ndarray:
            if view.data.covariates is None:
                return np.full((len(rows), len(model.columns)), np.nan)
            return build_design(model, view.data.covariates[rows], view.data.name, warns=False)

        terms = np.fmax.reduce([*self.items.compute_means(block, build_terms).values()])  # skips NaN
        return np.nan_to_num(terms) @ model.coefficients / self.space.projections[self.target].scaler.scale

    def iter_tables(self) -> Iterator[pl.DataFrame]:
        """Yield `Prediction.values` a block of items at a time. An item without any source gets nulls."""
        sources, features = list(self.items.views), list_features(self.space, self.target)
        widths = [self.space.projections[view].width for view in (*sources, self.target)]
        for block in self.items.split_blocks(max(widths)):
            components = self.items.compute_means(block, self._compute_components)
            has_source = np.column_stack([~np.isnan(values[:, 0]) for values in components.values()])
            weights = np.zeros(has_source.shape, np.float32)
            for mask in np.unique(has_source[has_source.any(axis=1)], axis=0):
                is_selected = (has_source == mask).all(axis=1)
                weights[np.ix_(is_selected, mask)], _ = self._combine_sources(
                    np.array(sources)[mask].tolist()
                )
            standardized = np.zeros((len(block), len(features)), np.float32)
            for source, source_weights in zip(sources, weights.T, strict=True):
                coefficients = self.arrays[f"coefficients{self.space.views.index(source)}"].astype(np.float32)
                weighted = np.nan_to_num(components[source][:, : len(coefficients)]) * source_weights[:, None]
                standardized += weighted @ coefficients
            values = standardized * self.arrays["deviations"] + self.arrays["means"]
            if has_additive_covariates(self.space, self.target):
                values += self._compute_covariate_effects(block)
            if self.space.projections[self.target].scaler.counts is not None:
                values = values.clip(min=0)
            values[~has_source.any(axis=1)] = np.nan
            table = pl.DataFrame(values, features, orient="row", nan_to_null=True)
            if self.items.ids is not None:
                table.insert_column(
                    0, self.items.ids.gather(block).alias("item" if "id" in features else "id")
                )
            yield table

    def write(self, output: OutputFile) -> None:
        """Write the predictions. An existing file is replaced only with `output.force`."""
        # A table with the same columns may hold the user's measurements.
        output.check_unused("--force to replace it")
        if output.path.suffix.lower() in (".npy", ".npz"):
            width = self.space.projections[self.target].width
            blocks = (table[:, -width:].to_numpy() for table in self.iter_tables())
            write_view(output, blocks, ids=self.items.ids, encoder=self.space.encoders.get(self.target))
        else:
            write_table(self.iter_tables(), output)
        log.info(f"wrote {self.target!r} for {self.items.count:,} items to {output}")
