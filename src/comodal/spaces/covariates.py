"""The effects of covariates on one view, which a space subtracts from that view's scaled rows."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from comodal.data.view import CovariateEffects, View
from comodal.errors import ComodalError
from comodal.progress import log

if TYPE_CHECKING:
    import polars as pl


class CovariateModel(NamedTuple):
    """A linear regression, with one term for a numeric covariate and one for each category of another.

    A second term of a numeric covariate is its squared deviation from its mean.

    Attributes:
        columns: each term's covariate.
        categories: each term's `hash_categories`, or 0 if it is numeric. A category may be a donor's id.
        means: each term's mean over the training rows.
        coefficients: float32, shape (terms, width), in the units of the scaled rows.
    """

    columns: tuple[str, ...]
    categories: np.ndarray
    means: np.ndarray
    coefficients: np.ndarray

    def describe_terms(self) -> str:
        counts = self.count_categories()
        return ", ".join(
            f"{name} ({count:,} categories)" if count else name for name, count in counts.items()
        )

    def count_categories(self) -> dict[str, int]:
        """Return each covariate's number of categories, which is 0 for a numeric one."""
        return {
            column: self.columns.count(column) if category else 0
            for column, category in zip(self.columns, self.categories, strict=True)
        }

    def expand_covariates(self, covariates: pl.DataFrame) -> pl.DataFrame:
        """Return the model's columns of `covariates`, with categories as strings, and any squared terms."""
        import polars as pl

        from comodal.data.ids import to_strings

        columns = []
        for column, category_count in self.count_categories().items():
            cells = to_strings(covariates[column]) if category_count else covariates[column].cast(float)
            columns.append(cells.alias(column))
            if not category_count and self.columns.count(column) > 1:
                deviations = cells - self.means[self.columns.index(column)]
                columns.append((deviations**2).alias(f"{column}, squared"))
        return pl.DataFrame(columns)


def hash_categories(cells: pl.Series) -> np.ndarray:
    """Return a uint64 hash of each cell as text, or 0 for a null."""
    import polars as pl

    from comodal.data.ids import to_strings

    texts = to_strings(cells)
    categories = texts.drop_nulls().unique()
    hashes = pl.Series([xxh3_64_intdigest(text.encode()) for text in categories], dtype=pl.UInt64)
    return texts.replace_strict(categories, hashes, default=0, return_dtype=pl.UInt64).to_numpy()


def build_design(
    model: CovariateModel, covariates: pl.DataFrame, name: str, *, warns: bool = True
) -> np.ndarray:
    """Return the terms (rows, terms) less `model.means`. A missing or new value gets the mean, which is 0."""
    design = np.zeros((covariates.height, len(model.columns)))
    for column, category_count in model.count_categories().items():
        if column not in covariates:
            raise ComodalError(f"the covariates of {name} have no column {column!r}, which was regressed out")
        cells, start = covariates[column], model.columns.index(column)
        terms = slice(start, start + model.columns.count(column))
        if category_count:
            values = hash_categories(cells)[:, None] == model.categories[terms]
            is_known = values.any(axis=1)
        elif cells.dtype.is_numeric() or not cells.count():
            numbers = cells.cast(float).to_numpy()
            values = np.column_stack([numbers, (numbers - model.means[start]) ** 2])[:, : terms.stop - start]
            is_known = cells.is_not_null().to_numpy()
        else:
            raise ComodalError(f"the covariate {column!r} of {name} holds text; give numbers, as in the fit")
        design[is_known, terms] = values[is_known] - model.means[terms]
        if warns and not is_known.all():
            log.warning(
                f"{name}: {np.count_nonzero(~is_known):,} rows have a missing or new {column!r}, such as "
                f"{cells.filter(~is_known)[0]!r}, so they are not corrected for it"
            )
    return design


def apply_covariates(view: View, name: str, model: CovariateModel | None) -> View:
    """Return `view` with the effects that `model`, of the space's view `name`, gives its covariates."""
    if model is None:
        if view.covariates is not None:
            log.warning(f"{name!r} was fitted without covariates, so those of {view.name} are not used")
        return view
    if view.covariates is None:
        log.warning(
            f"{view.name} has no --covariates, so its rows are not corrected for "
            f"{', '.join(map(repr, model.count_categories()))} as those of {name!r} were"
        )
        return view
    design = build_design(model, view.covariates, view.name)
    return replace(view, covariate_effects=CovariateEffects(design, model.coefficients))
