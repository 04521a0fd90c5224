"""The options that say how to read scene files and views, shared by the commands that take them."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from comodal.errors import ComodalError
from comodal.io.options import SceneReadOptions, TableReadOptions

if TYPE_CHECKING:
    import polars as pl

    from comodal.data.scenes import Scenes
    from comodal.data.view import View
    from comodal.spaces.space import Space

Encoders = Annotated[
    list[str] | None,
    Parameter(
        help="NAME=MODEL: the encoder of a view whose vectors were made elsewhere, or where its model "
        "directory has moved. Repeatable."
    ),
]
HubCorrection = Annotated[
    bool,
    Parameter(
        negative="--no-hub-correction", help="Lower the scores of items that are close to every query."
    ),
]
CheckInputs = Annotated[
    bool,
    Parameter(negative="--no-check-inputs", help="Refuse vectors unlike those that the space was fitted on."),
]
_LIST_OPTIONS = ("vector_column", "exclude_column", "covariate_column")
_READING_OPTIONS = Parameter(name="*", group=Group("Reading files", sort_key=9))


def split_spec(spec: str) -> tuple[str, str]:
    """Split NAME=FILE into the name and the file."""
    name, _, path = spec.partition("=")
    if not (name and path):
        raise ComodalError(f"expected NAME=FILE, such as image=photos.npy, but got {spec!r}")
    return name, path


def _split_by_view(value: str | None) -> list[str]:
    """Split "a=x,b=y" into its NAME=VALUE entries. Any other value is one entry."""
    return [] if value is None else re.split(r",(?=[^,=]+=)", value)


def get_provided_options(options: object) -> dict[str, Any]:
    """Return the fields of the dataclass instance `options` that differ from their defaults, if any."""
    if not is_dataclass(options) or isinstance(options, type):
        return {}
    defaults = asdict(type(options)())
    return {name: value for name, value in asdict(options).items() if value != defaults[name]}


@_READING_OPTIONS
@dataclass(frozen=True, kw_only=True)
class SceneOptions(SceneReadOptions):
    def read_scenes(self, paths: Iterable[str | Path]) -> Scenes:
        from comodal.io.scenes.reader import read_scenes

        options = {field.name: getattr(self, field.name) for field in fields(SceneReadOptions)}
        return read_scenes(*paths, **options)


@_READING_OPTIONS
@dataclass(frozen=True, kw_only=True)
class ViewOptions(TableReadOptions):
    """How to read views.

    Attributes:
        id_column: A table's column of ids, if it has no conventional name. By view: NAME=COLUMN,NAME=COLUMN.
        no_header: The table has no header row. Its columns are then named by their number, from 1.
        sheet: The sheet of a workbook to read. By view: NAME=SHEET,NAME=SHEET.
        vector_column: A table's columns of vectors, or NAME=COLUMNS for one view. Repeatable.
        ids: NAME=FILE or NAME=GLOB: ids for a view that has none, in its rows' order. Repeatable.
        layout: A table's shape, or NAME=LAYOUT for one view: wide (an item a row), transposed (an item a
            column) or long (a value a row). Repeatable.
        exclude_column: Columns to leave out, as names and patterns, or NAME=COLUMNS. Repeatable.
        impute: Fill scattered missing cells from the other cells of their rows.
        covariates: A table of id and what to regress out, such as batch and age; or NAME=FILE for one view.
            Give it to fit, and again with later rows.
        covariate_column: The covariates among that table's columns; by default all. Repeatable.
    """

    vector_column: list[str] | None = None
    ids: list[str] | None = None
    layout: list[str] | None = None
    exclude_column: list[str] | None = None
    impute: bool = False
    covariates: list[str] | None = None
    covariate_column: list[str] | None = None

    def _list_values(self) -> dict[str, list[str]]:
        """Return the values, each VALUE or NAME=VALUE, of the options that can differ by view."""
        return {
            "id_column": _split_by_view(self.id_column),
            "sheet": _split_by_view(self.sheet),
            "vector_column": self.vector_column or [],
            "ids": ["=".join(split_spec(spec)) for spec in self.ids or ()],
            "layout": self.layout or [],
            "exclude_column": self.exclude_column or [],
            "covariates": self.covariates or [],
            "covariate_column": self.covariate_column or [],
        }

    def get_read_options(self, name: str) -> dict[str, Any]:
        """Return the keywords of `read_view` for the view `name`."""
        read_options: dict[str, Any] = {"no_header": self.no_header}
        if self.impute:
            read_options["impute"] = True
        for option, values in self._list_values().items():
            view_values = [text.removeprefix(f"{name}=") for text in values if text.startswith(f"{name}=")]
            common_values = [text for text in values if "=" not in text]
            selected = (
                view_values + common_values if option == "exclude_column" else view_values or common_values
            )
            if selected:
                read_options[option] = ",".join(selected) if option in _LIST_OPTIONS else selected[-1]
        return read_options

    def read_view(self, spec: str) -> tuple[str, View]:
        """Return the name and the view of NAME=FILE."""
        from comodal.io.views.reader import read_view

        name, path = split_spec(spec)
        return name, read_view(path, modality=name, **self.get_read_options(name))

    def read_views(self, specs: Iterable[str], *, beside: Iterable[str] = ()) -> dict[str, View]:
        """Read each NAME=FILE of `specs`. The options may also name a view in `beside`, read separately."""
        specs = list(specs)
        names = [split_spec(spec)[0] for spec in specs]
        for name in names:
            if names.count(name) > 1:
                raise ComodalError(f"view {name!r} is given twice; for shards, give one quoted glob")
        known_names = dict.fromkeys([*names, *(spec.partition("=")[0] for spec in beside)])
        for option, values in self._list_values().items():
            for name, _ in (split_spec(text) for text in values if "=" in text):
                if name not in known_names:
                    raise ComodalError(
                        f"--{option.replace('_', '-')} names the view {name!r}, "
                        f"but the views are {', '.join(known_names)}"
                    )
        return dict(map(self.read_view, specs))


@_READING_OPTIONS
@dataclass(frozen=True, kw_only=True)
class InputOptions(SceneOptions, ViewOptions):
    """The options of a command that takes scenes for a graph, and views for a space."""


def load_space(path: Path, encoder_specs: list[str] | None) -> Space:
    """Open a space, and apply each NAME=MODEL of --encoder to it."""
    from comodal.spaces.space import Space

    space = Space.load(path)
    for view, model in map(split_spec, encoder_specs or ()):
        space.set_encoder(view, model)
    return space


def read_named_view(spec: str, inputs: ViewOptions) -> str | dict[str, View]:
    """Read NAME=FILE as {name: view}. A bare NAME refers to a space's own items, and is returned."""
    is_file = bool(Path(spec).suffix) and Path(spec).exists()
    return dict([inputs.read_view(spec)]) if "=" in spec or is_file else spec


def read_groups(path: Path | None, inputs: ViewOptions, column: str | None) -> Path | pl.DataFrame | None:
    """Return the argument `groups` for the options --groups and --group-column."""
    if column is not None and path is None:
        raise ComodalError("--group-column names a column of a table; give it with --groups")
    return path if column is None else read_labels(path, inputs, column)


def read_labels(path: Path | None, inputs: ViewOptions, label_column: str | None) -> pl.DataFrame | None:
    """Read a table of classes as the columns id (if it has one) and label."""
    from comodal.io.inputs import to_labels

    return None if path is None else to_labels(path, id_column=inputs.id_column, label_column=label_column)
