"""The options for reading views, shared by the library and the commands. It imports no NumPy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Literal, TypedDict, get_args

from comodal.errors import ComodalError, UnknownNameError
from comodal.io.options import TableReadOptions
from comodal.outputs import StrPath

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame, IntoSeries
    from numpy.typing import ArrayLike

type IdsLike = StrPath | IntoFrame | Iterable[object]
type CovariatesLike = StrPath | IntoFrame | IntoSeries | ArrayLike
type TableLayout = Literal["wide", "long", "transposed"]
type ByView[T] = T | Mapping[str, T] | None


@dataclass(frozen=True, kw_only=True)
class ViewReadOptions(TableReadOptions):
    """How to read a view. Every call that takes views takes these as keywords, or as dicts by view name.

    Attributes:
        vector_column: The column or array of vectors, or numeric columns as names and patterns: "f*,age"
            or ["f*", "age"].
        ids: One id a row, in order: a sequence, a frame, or a file or glob of files. A file is a table, whose
            column `id_column` then names, or has one id a line.
        layout: A table's shape. "wide" has one item a row, "transposed" one item a column, and "long" one
            value a row, after its item and feature. By default it is wide, unless it looks like another.
        exclude_column: Columns to leave out, as names and patterns.
        impute: Fill scattered missing cells from the other cells of their rows.
        covariates: A table of what to regress out, such as batch and age: with the view's ids, or for a view
            without ids in its order. Later inputs to the space take it too.
        covariate_column: The covariates in that table, as names and patterns; by default all its columns.
        modality: The modality of a MuData or an .h5mu file; by default the view's name.
    """

    vector_column: str | Sequence[str] | None = None
    ids: IdsLike | None = None
    layout: TableLayout | None = None
    exclude_column: str | Sequence[str] | None = None
    impute: bool = False
    covariates: CovariatesLike | None = None
    covariate_column: str | Sequence[str] | None = None
    modality: str | None = None

    def __post_init__(self) -> None:
        layouts = get_args(TableLayout.__value__)
        if self.layout is not None and self.layout not in layouts:
            raise UnknownNameError("layout", self.layout, layouts)
        if self.covariate_column is not None and self.covariates is None:
            raise ComodalError("--covariate-column selects columns of a table; give it with --covariates")


class ViewReadKeywords(TypedDict, total=False):
    """`ViewReadOptions` as the keywords of a call that takes views: `**options: Unpack[ViewReadKeywords]`."""

    id_column: ByView[str]
    no_header: ByView[bool]
    sheet: ByView[str]
    vector_column: ByView[str | Sequence[str]]
    ids: ByView[IdsLike]
    layout: ByView[TableLayout]
    exclude_column: ByView[str | Sequence[str]]
    impute: ByView[bool]
    covariates: ByView[CovariatesLike]
    covariate_column: ByView[str | Sequence[str]]
    modality: ByView[str]


VIEW_READ_OPTION_NAMES = tuple(field.name for field in fields(ViewReadOptions))
