"""The `info` command."""

from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from comodal.cli.inputs import InputOptions, get_provided_options, split_spec
from comodal.cli.output import show, show_metadata

if TYPE_CHECKING:
    from comodal.storage import JsonObject

_MAX_LISTED_NAMES = 8
_MAX_TEXT_LENGTH = 80


def info(
    files: Annotated[list[str], Parameter(consume_multiple=True)],
    /,
    *,
    json: bool = False,
    inputs: InputOptions | None = None,
) -> None:
    """Check a model and describe it, or describe a data file as comodal would read it.

    A data file is read whole. The result has its format, the columns used and left out, the counts, the
    width, the encoder and the first five items.

    Examples:
        comodal info photos.comodal
        comodal info labels.csv captions.csv
        comodal info vectors.parquet --vector-column embedding

    Args:
        files: A graph or a space; scene files; or one view, as FILE or NAME=FILE.
        json: Print JSON, with all that a model records and every column's name.
    """
    from comodal.api.description import describe

    is_named_view = "=" in files[0] and not Path(files[0]).exists()
    view_name, first_path = split_spec(files[0]) if is_named_view else ("view", files[0])
    options = _get_options(inputs or InputOptions(), view_name)
    if is_named_view and first_path.lower().endswith(".h5mu"):
        options["modality"] = view_name
    description = describe(first_path, *files[1:], **options)
    if json:
        print(dumps(description, indent=2))
    elif "recorded" in description:
        del description["recorded"]
        show_metadata(description)
    else:
        if "scenes" in description:
            _show_scenes(description["scenes"])
        if len(description) > 1:
            print()
        if "view" in description:
            _show_fields({"read_as": "a view"} | description["view"])


def _get_options(inputs: InputOptions, view_name: str) -> JsonObject:
    """Return the options that were given, with the view's NAME= prefix, which is optional here, removed."""
    named_ids = [spec if "=" in spec else f"{view_name}={spec}" for spec in inputs.ids or ()]
    return get_provided_options(inputs) | replace(inputs, ids=named_ids).get_read_options(view_name)


def _show_scenes(description: JsonObject) -> None:
    import polars as pl

    first_scenes = description.pop("first_scenes")
    for scene_input in description.pop("inputs"):
        _show_fields({"read_as": "scenes"} | scene_input)
        print()
    _show_fields(description)
    if first_scenes:
        print()
        rows = [scene | {"texts": " | ".join(scene["texts"])[:_MAX_TEXT_LENGTH]} for scene in first_scenes]
        show(pl.DataFrame(rows))


def _show_fields(description: JsonObject) -> None:
    """Print the fields that have a value, with long lists abbreviated."""
    fields = {}
    for name, value in description.items():
        if isinstance(value, list) and len(value) > _MAX_LISTED_NAMES:
            fields[name] = [*value[:_MAX_LISTED_NAMES], f"and {len(value) - _MAX_LISTED_NAMES:,} more"]
        elif value not in (None, [], {}):
            fields[name] = value
    show_metadata({name.replace("_", " "): value for name, value in fields.items()})
