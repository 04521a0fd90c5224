"""The `obs` annotations of an .h5ad or .h5mu file as a table, whose column "id" holds the cells' names."""

from pathlib import Path

import polars as pl

from comodal.io.measurements.single_cell import AnnotatedData, open_annotated_data
from comodal.io.tables.frames import FrameTable
from comodal.io.tables.table import PANDAS_INDEX


def open_observations(path: Path) -> FrameTable:
    """Return every cell's annotations. In a MuData, a column's first value in any modality counts."""
    with open_annotated_data(path) as data:
        frames = [_convert_annotations(part) for part in (data, *getattr(data, "mod", {}).values())]
    cells = pl.concat(frames, how="diagonal_relaxed").group_by("id", maintain_order=True)
    return FrameTable(cells.agg(pl.all().drop_nulls().first()), str(path))


def _convert_annotations(data: AnnotatedData) -> pl.DataFrame:
    annotations = data.obs.assign(id=data.obs_names).reset_index(drop=True)
    categorical_columns = annotations.select_dtypes("category").columns
    frame = FrameTable(annotations.astype(dict.fromkeys(categorical_columns, "string"))).frame
    return frame.drop(PANDAS_INDEX, strict=False)
