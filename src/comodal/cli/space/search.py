"""The commands `transform` and `search`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from comodal.cli.inputs import CheckInputs, Encoders, HubCorrection, ViewOptions, load_space, read_named_view
from comodal.cli.output import (
    DeviceName,
    OptionalFile,
    RequiredOutput,
    TableOutput,
    Top,
    show,
)
from comodal.errors import ComodalError
from comodal.progress import log

_PRINTED_FEATURE_COUNT = 10


def transform(
    space: Path,
    /,
    *views: str,
    output: RequiredOutput,
    predict: str | None = None,
    scores: OptionalFile = None,
    pairs: list[Path] | None = None,
    role: Literal["query", "gallery"] | None = None,
    for_view: Annotated[str | None, Parameter(name="--for")] = None,
    check_inputs: CheckInputs = True,
    device: DeviceName = "cpu",
    inputs: ViewOptions | None = None,
) -> None:
    """Map views into a space, or predict one view from others.

    Example:
        comodal transform photos.comodal image=photos.parquet --role gallery -o index.npz
        comodal transform mice.comodal gene=gene.csv --predict lipid -o lipid-predicted.csv

    Args:
        space: The space file.
        views: NAME=FILE, or the NAME of a view whose items the space carries. Several give one joint vector
            an item, from whichever of them it has.
        output: The float32 vectors, as .npz, .parquet or .csv with their ids, or as .npy without.
        predict: Write this view's own columns instead, and list their held-out R².
        scores: With --predict, write every feature's held-out R² to this table: feature, r2.
        pairs: A table of id pairs, if ids differ by view. Repeatable.
        role: Make vectors whose inner products are the scores of search, for any index.
        for_view: The view that will query this gallery, if the space has more than two.
    """
    from comodal.spaces.space import Space

    inputs = inputs or ViewOptions()
    if not views:
        raise ComodalError("give the items to transform, as in image=photos.npy")
    if scores is not None and predict is None:
        raise ComodalError("--scores is the table of a prediction's R²; give --predict VIEW")
    model = Space.load(space)
    if predict is None and len(views) == 1 and pairs is None:
        name, data = inputs.read_view(views[0]) if "=" in views[0] else (views[0], None)
        model.transform_to_file(
            name, data, output, role=role, for_view=for_view, device=device, check_inputs=check_inputs
        )
    elif role or for_view or device != "cpu":
        raise ComodalError("--role, --for and --device apply to one view's vectors; omit them, or the others")
    elif predict is None:
        model.transform_joint_to_file(
            inputs.read_views(views), output, pairs=pairs, check_inputs=check_inputs
        )
    else:
        import polars as pl

        sources = inputs.read_views(views)
        table = model.predict_to_file(sources, predict, output, pairs=pairs, check_inputs=check_inputs)
        mean_score = table.select(pl.col("r2").mean().fill_null(0)).item()
        log.info(f"held-out R² over {table.height:,} features: mean {mean_score:.3f}")
        best_rows = table.sort("r2", descending=True, nulls_last=True, maintain_order=True)
        show(best_rows.head(_PRINTED_FEATURE_COUNT) if scores is None else table, scores)


def search(
    space: Path,
    /,
    *,
    gallery: str,
    queries: str | None = None,
    text: list[str] | None = None,
    image: list[str] | None = None,
    audio: list[str] | None = None,
    item: list[str] | None = None,
    among: Path | None = None,
    texts: Path | None = None,
    with_rows: bool = False,
    encoder: Encoders = None,
    k: Top = 10,
    output: TableOutput = None,
    hub_correction: HubCorrection = True,
    prepared: bool = False,
    check_inputs: CheckInputs = True,
    device: DeviceName = "cpu",
    inputs: ViewOptions | None = None,
) -> None:
    """Find each query's nearest gallery items.

    Columns: query, rank, item, score. --with-rows adds row, and --texts adds row and text.

    Example:
        comodal search photos.comodal --queries text=captions.npy --gallery image=photos.npy -k 5
        comodal search photos.comodal --text "a dog on grass" --gallery image=photos.parquet

    Args:
        space: The space file.
        gallery: NAME=FILE, or the NAME of a view whose items the space carries.
        queries: As --gallery. Beside --text, --image or --audio, the NAME of the view whose encoder to use.
        text: A typed query, for the encoder that the space recorded; or a word that it carries. Repeatable.
        image: A photo to search with. Repeatable.
        audio: A sound file to search with. Repeatable.
        item: Use only the query with this id. Repeatable.
        among: A list or table of ids. Only those gallery items are returned.
        texts: The gallery's texts, as `encode` took them, to show which one matched.
        with_rows: Add the index of each item's best row in the gallery.
        prepared: The gallery is transformed, but another program saved it without comodal's metadata.
    """
    from comodal.io.views.id_files import read_id_file

    inputs = inputs or ViewOptions()
    model = load_space(space, encoder)
    gallery_view = read_named_view(gallery, inputs)
    is_same_view = (queries or "").partition("=")[0] == gallery.partition("=")[0]
    if is_same_view and queries != gallery:
        inputs = replace(inputs, ids=None)  # within one view, --ids names the gallery's items
    has_media = bool(text or image or audio)
    batches = model.search_batches(
        queries
        if queries is None or (has_media and "=" not in queries)
        else read_named_view(queries, inputs),
        gallery_view,
        text=text or None,
        image=image or None,
        audio=audio or None,
        k=k,
        items=item,
        among=None if among is None else read_id_file(among, inputs.id_column),
        texts=texts,
        with_rows=with_rows,
        hub_correction=hub_correction,
        prepared=prepared,
        device=device,
        check_inputs=check_inputs,
    )
    show(batches, output)
