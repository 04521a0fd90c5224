"""The one input path: whatever a user holds, to scenes, a view or a table.

Every public call converts its inputs here, once, and passes on its reading options as keywords. Each reader
is imported at its first use, so that a view from an array needs only NumPy.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.views.reader import ViewLike as ViewLike
from comodal.io.views.reader import convert_to_view
from comodal.io.views.reader import is_path as is_path
from comodal.outputs import StrPath

if TYPE_CHECKING:
    import polars as pl
    from narwhals.typing import IntoFrame, IntoSeries

    from comodal.data.scenes import Scenes

type TableLike = StrPath | IntoFrame
type SceneRecord = Mapping[str, object]
type ScenesLike = Scenes | TableLike | Sequence[StrPath] | SceneRecord | Iterable[SceneRecord]
type ViewsLike = Mapping[str, ViewLike]
type PairsLike = TableLike | Sequence[TableLike] | Mapping[object, object] | Iterable[Sequence[object]]
type LabelsLike = TableLike | IntoSeries | Mapping[object, object] | Iterable[object]


def to_scenes(data: ScenesLike, *, single_pass: bool = False, **read_options: Any) -> Scenes:
    """Convert paths, a frame, a dict or an iterable of dicts to scenes.

    Args:
        data: the scenes. The result of `read_scenes` is returned unchanged.
        single_pass: the caller reads the scenes only once, so an iterator need not be held in memory.
        read_options: the fields of `SceneReadOptions`.
    """
    from comodal.data.scenes import Scenes
    from comodal.io.options import SceneReadOptions
    from comodal.io.scenes.reader import read_scenes
    from comodal.io.scenes.records import read_records
    from comodal.io.tables.frames import is_frame

    options = SceneReadOptions(**read_options)
    if isinstance(data, Scenes):
        if options != SceneReadOptions():
            raise ComodalError(
                f"these scenes are already open; pass {', '.join(read_options)} to read_scenes"
            )
        return data
    if is_path(data) or is_frame(data):
        return read_scenes(data, **read_options)
    if isinstance(data, list | tuple) and data and all(map(is_path, data)):
        return read_scenes(*data, **read_options)
    return read_records(data, options, single_pass=single_pass)


def to_view(data: ViewLike, name: str, **read_options: Any) -> View:
    """Convert a path, a frame, an array, a tensor or a dict of vectors by id to the view called `name`.

    `read_options` are the fields of `ViewReadOptions`. Each may be a dict by view name.
    """
    for option, value in read_options.items():
        if isinstance(value, Mapping):
            read_options[option] = value.get(name)
    return convert_to_view(data, name, **read_options)


def to_views(views: ViewsLike, **read_options: Any) -> dict[str, View]:
    """Apply `to_view` to each of `views`, by name."""
    if not isinstance(views, Mapping) or not all(isinstance(name, str) and name for name in views):
        raise ComodalError("give the views by name, as in {'image': images, 'text': captions}")
    check_view_options(views, **read_options)
    return {name: to_view(data, name, **read_options) for name, data in views.items()}


def check_view_options(view_names: Iterable[str], **read_options: object) -> None:
    """Raise ComodalError if an option given as a dict by view has a key that is not in `view_names`."""
    view_names = list(view_names)
    for option, value in read_options.items():
        for name in value if isinstance(value, Mapping) else ():
            if name not in view_names:
                raise UnknownNameError(f"view in {option}:", name, view_names)


def to_table(data: TableLike, *, expected: Sequence[str] = (), headerless: bool = False) -> pl.DataFrame:
    """Convert a path or a frame to a polars frame. `expected` and `headerless` are as in `open_table`."""
    from comodal.io.tables.reader import read_table

    return read_table(data, expected=expected, headerless=headerless)


def to_pairs(data: PairsLike, view_names: Iterable[str]) -> pl.DataFrame:
    """Convert a table, a list of (id, id) or (id, id, weight), or a dict of partners to a table of pairs."""
    from comodal.io.item_tables import read_pairs

    return read_pairs(data, view_names)


def split_pair_sources(data: PairsLike) -> list[PairsLike]:
    """Return the tables in `data`: its elements if it is a list of paths or frames, and otherwise itself."""
    from comodal.io.tables.frames import is_frame

    if isinstance(data, list | tuple) and data and all(is_path(item) or is_frame(item) for item in data):
        return list(data)
    return [data]


def to_pair_tables(data: PairsLike, view_names: Collection[str]) -> list[pl.DataFrame]:
    """Apply `to_pairs` to one table of pairs, or to each of a list of paths or frames."""
    return [to_pairs(source, view_names) for source in split_pair_sources(data)]


def to_labels(
    data: LabelsLike, *, kind: str = "label", id_column: str | None = None, label_column: str | None = None
) -> pl.DataFrame:
    """Convert a table, a dict by id or a sequence to the table that `data.class_labels` takes.

    `kind` is "label" or "group", and decides which column names are conventional.
    """
    from comodal.io.item_tables import read_labels

    return read_labels(data, kind=kind, id_column=id_column, label_column=label_column)
