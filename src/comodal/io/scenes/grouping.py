"""Grouping the rows of a scene into one row, in which repeated labels and texts count once."""

import polars as pl


def group_rows(rows: pl.DataFrame, keys: list[str], *aggregations: pl.Expr) -> pl.DataFrame:
    """Return one row for each value of `keys`, with its labels and its texts concatenated.

    The result can be grouped again. Its column `pair_count` counts the rows with one label and one text.
    """
    labels, texts = pl.col("labels"), pl.col("texts")
    is_pair = (labels.list.len() == 1) & (texts.list.len() == 1)
    pair_count = pl.col("pair_count") if "pair_count" in rows else is_pair
    return rows.group_by(keys, maintain_order=True).agg(
        labels.list.explode(empty_as_null=False),
        texts.list.explode(empty_as_null=False),
        *aggregations,
        pair_count=pair_count.sum(),
    )


def remove_repeated_sections(rows: pl.DataFrame) -> pl.DataFrame:
    """Empty the texts that a section gives a scene, if an earlier section gave it the same ones."""
    by_section = group_rows(rows, ["scene_index", "section"])
    is_new = pl.struct("scene_index", pl.col("texts").hash()).is_first_distinct()
    return by_section.with_columns(texts=pl.when(is_new).then("texts").otherwise([]))


def remove_repeats(scenes: pl.DataFrame) -> pl.DataFrame:
    """Remove repeated labels from the result of `group_rows`, and texts that repeat for every label.

    A table in long form has a row for each label and text of a scene. Its texts must count once.
    """
    labels, texts, pair_count = pl.col("labels"), pl.col("texts"), pl.col("pair_count")
    has_only_pairs = (pair_count == labels.list.len()) & (pair_count == texts.list.len())
    long_form = scenes.filter(pair_count > 1, has_only_pairs).select("scene_index", labels, texts)
    if long_form.height:
        pairs = long_form.explode("labels", "texts", empty_as_null=False)
        by_label = pairs.group_by("scene_index", "labels", maintain_order=True).agg(texts)
        variant_count = texts.list.sort().hash().n_unique()
        by_scene = by_label.group_by("scene_index").agg(
            common_texts=texts.first(), variant_count=variant_count
        )
        scenes = scenes.join(by_scene.filter(variant_count=1), "scene_index", "left")
        scenes = scenes.with_columns(texts=pl.coalesce("common_texts", "texts"))
    return scenes.select("scene_index", labels.list.unique(maintain_order=True), texts)
