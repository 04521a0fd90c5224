"""Find the text or the image file that each row of a view was made from, to show it."""

from pathlib import Path

import polars as pl

from comodal.data.ids import normalize_ids
from comodal.data.view import View, ViewOrigin
from comodal.errors import ComodalError
from comodal.media.inputs import MediaInputs, MediaLike, collect_media_inputs
from comodal.media.manifest import Manifest, hash_text, read_manifest


def find_row_texts(view: View, texts: MediaLike, text_column: str | None = None) -> pl.Series:
    """Return each row's text, or null. `texts` is what `encode` takes.

    In a file from `encode`, rows find their texts by content hash, even if `texts` has been reordered since.
    """
    manifest = _read_text_manifest(view)
    try:
        inputs = collect_media_inputs(
            texts, "text", manifest.source.get("id_column"), text_column or manifest.source.get("text_column")
        )
    except ComodalError:  # `texts` may be another table, without the recorded columns
        inputs = collect_media_inputs(texts, "text", text_column=text_column)
    is_row_selection = view.origin == ViewOrigin()  # `view[rows]` keeps the paths, but not the order
    if is_row_selection or len(manifest.row_hashes) != len(view):
        return _match_texts_by_id(view, inputs)
    texts_by_hash = {hash_text(text): text for text in inputs.items}
    row_texts = pl.Series("text", list(map(texts_by_hash.get, manifest.row_hashes)), pl.String)
    return row_texts.fill_null(_match_texts_by_id(view, inputs)) if row_texts.has_nulls() else row_texts


def _read_text_manifest(view: View) -> Manifest:
    """Return the manifest of the one file that `view` was read from, or an empty one."""
    if (view.encoder or {}).get("modality") != "text" or len(view.paths) != 1:
        return Manifest()
    path = Path(view.paths[0])
    return read_manifest(path) if path.suffix in (".parquet", ".npz") and path.is_file() else Manifest()


def _match_texts_by_id(view: View, inputs: MediaInputs) -> pl.Series:
    """Give the rows of an id its texts in order. Without ids on either side, pair them by position."""
    items = pl.Series("text", inputs.items, pl.String)
    if (view.ids is None or inputs.ids is None) and len(items) == len(view):
        return items
    if inputs.ids is None:
        raise ComodalError(f"{inputs.name} has {len(items):,} texts, but {view.name} has {len(view):,} rows")
    ids, counts = (
        view.get_ids(),
        {"position": pl.int_range(pl.len()).over("id"), "count": pl.len().over("id")},
    )
    rows = pl.DataFrame({"id": ids}).with_columns(**counts)
    provided = pl.DataFrame({"id": normalize_ids(inputs.ids, ids), "text": items}).with_columns(**counts)
    matches = rows.join(provided, ["id", "position"], "left", maintain_order="left")
    _check_any_match(matches["text"], view, inputs.name, inputs.ids)
    conflicts = matches.filter(pl.col("count") > 1, pl.col("count") != pl.col("count_right"))
    if conflicts.height:
        item_id, row_count, text_count = conflicts.select("id", "count", "count_right").row(0)
        raise ComodalError(
            f"{item_id!r} has {row_count} rows in {view.name}, but {text_count} texts in {inputs.name}; "
            "give the texts that were encoded"
        )
    return matches["text"]


def find_row_images(view: View, images: MediaLike) -> pl.Series:
    """Return the path of each row's image among `images`, or null. Ids match file names as views pair."""
    files = collect_media_inputs(images, "image")
    assert files.ids is not None
    ids = view.get_ids()
    paths = ids.replace_strict(normalize_ids(files.ids, ids), files.items, default=None).rename("path")
    _check_any_match(paths, view, files.name, files.ids)
    return paths


def _check_any_match(matches: pl.Series, view: View, name: str, ids: pl.Series) -> None:
    # Otherwise ids that count from 1 would give each row the preview of the previous one.
    if view.ids is None and matches.head(1).has_nulls():
        raise ComodalError(
            f"{view.name} has no ids, so they are row indices from 0, but {name} has ids such as {ids[0]!r} "
            "and no '0'; give the view its ids with --ids"
        )
    if len(view) and matches.is_null().all():
        raise ComodalError(
            f"{name} has ids such as {ids[0]!r}, and {view.name} has ids such as {view.get_ids()[0]!r}; "
            "none is shared"
        )
