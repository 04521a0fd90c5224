"""The sections of a graph's report that quote scenes: suggested fixes, duplicates and confusions.

A ticked fix or merge becomes a row of a CSV file for `comodal fix`, which the page offers for download.
"""

import re
from collections.abc import Iterable

import polars as pl

from comodal.concepts.audit.pipeline import run_audit
from comodal.concepts.audit.tables import AuditSummary
from comodal.concepts.curation.confusions import find_confusions
from comodal.concepts.curation.duplicates import find_duplicates
from comodal.concepts.curation.fix_table import MAX_FIX_TEXT_LENGTH
from comodal.data.formulas import escape_formulas
from comodal.data.scenes import Scenes
from comodal.media.inputs import MediaLike
from comodal.report.page import Block, Collapsible, Section, render_template
from comodal.report.previews import render_scene_thumbnails
from comodal.storage import JsonObject

_EXPANDED_CARD_COUNT = 6
_MAX_SCENE_CARDS, _MAX_GROUP_CARDS, _MAX_PAIR_CARDS = 48, 24, 12
_MAX_FIXES_PER_CARD = 6
_MAX_GROUP_SCENES = 4
_MAX_SUMMARY_LABELS = 20
_SCENE_EXCERPT_LENGTH, _EXAMPLE_EXCERPT_LENGTH = 320, 160
_CSV_COLUMNS = ("id", "action", "label", "new_label", "accept", "file")


def build_curation_sections(scenes: Scenes, images: MediaLike | None, tokenizer: str) -> list[Section]:
    """Return the section of suggested fixes, and those of duplicates and confusions if there are any."""
    title = "Suspicious scenes"
    has_labels_and_texts = (pl.col("labels").list.len() > 0) & pl.col("texts").list.join("").str.contains(
        r"[\p{L}\p{N}]"
    )
    if not any(batch.select(has_labels_and_texts.any()).item() for batch in scenes):
        return [Section(title, "None of the scenes has both labels and text, so nothing can disagree.")]
    description, blocks = _describe_fixes(scenes, images, tokenizer)
    download_bar = render_template("accepted", header=",".join(_CSV_COLUMNS))
    return [
        Section(title, description, [*blocks, download_bar]),
        *_build_duplicate_sections(scenes),
        *_build_confusion_sections(scenes),
    ]


def _describe_fixes(scenes: Scenes, images: MediaLike | None, tokenizer: str) -> tuple[str, list[Block]]:
    """Return the summary and the blocks for the scenes with the likeliest fixes."""
    summary = AuditSummary()
    with run_audit(scenes, tokenizer=tokenizer) as tables:
        fixes = next(tables.fixes)  # the likeliest, which are far more than the page shows
        keys = [column for column in ("id", "file", "text") if column in fixes]
        fixes = fixes.unique([*keys, "label"], keep="first", maintain_order=True)
        shown = fixes.group_by(keys, maintain_order=True).agg(fixes=pl.struct(pl.all().exclude(keys)))
        shown = shown.head(_MAX_SCENE_CARDS)
        label_lists = [
            batch.filter(pl.col("id").is_in(shown["id"].implode())).select(*keys, "labels")
            for batch in map(summary.add, tables.scenes)
        ]
    scored_count = summary.scene_count - summary.unscored_count
    description = (
        f"{summary.flagged_count:,} of the {scored_count:,} scenes that can be judged probably have "
        "a wrong or missing label."
    )
    if shown.is_empty():
        return description, []
    audited = (
        pl.concat(label_lists)
        .with_columns(pl.col("text").str.head(MAX_FIX_TEXT_LENGTH))
        .unique(keys, keep="first")
    )
    shown = shown.join(audited, keys, maintain_order="left")
    thumbnails = render_scene_thumbnails(shown["id"], images)
    cards = list(map(_build_scene_card, shown.to_dicts(), thumbnails, strict=True))
    blocks = [
        *_render_cards("scenes", cards),
        Collapsible("The labels most often in doubt", summary.build_table().head(_MAX_SUMMARY_LABELS)),
        "The command “comodal audit SCENES --fixes FILE” writes every suggestion.",
    ]
    instructions = (
        "Each fix has its probability, and the words that suggest it are marked. Tick those that you accept."
    )
    return f"{description} {instructions}", blocks


def _build_scene_card(scene: JsonObject, thumbnail: str | None) -> JsonObject:
    fixes = scene["fixes"][:_MAX_FIXES_PER_CARD]
    words = []
    for fix in fixes:
        fix["csv_row"] = _format_csv_row(fix | {"id": scene["id"], "file": scene.get("file")})
        words += fix["evidence"].partition("; ")[0].rpartition(": ")[2].split(", ")
    return scene | {
        "fixes": fixes,
        "spans": split_excerpt(scene["text"], words, _SCENE_EXCERPT_LENGTH),
        "thumbnail": thumbnail,
    }


def _build_duplicate_sections(scenes: Scenes) -> list[Section]:
    duplicates = find_duplicates(scenes)
    if duplicates.is_empty():
        return []
    # Each distinct label set or file comes before any repeat, so that a short list shows the conflict.
    variant = pl.struct("group", "file", pl.col("labels").list.sort().list.join("\n"))
    groups = duplicates.sort("group", ~variant.is_first_distinct(), maintain_order=True)
    groups = groups.group_by("group", maintain_order=True).agg(
        pl.first("conflict"),
        size=pl.len(),
        is_leak=pl.col("file").n_unique() > 1,
        scenes=pl.struct("id", "file", "labels", "text").head(_MAX_GROUP_SCENES),
    )
    leaks = f", and {groups['is_leak'].sum():,} span files" if len(scenes.shards) > 1 else ""
    description = (
        f"{groups.height:,} groups of scenes have equal or nearly equal texts. "
        f"Of those, {groups['conflict'].sum():,} have conflicting labels{leaks}."
    )
    hint = "The command “comodal audit SCENES --duplicates FILE” writes every group."
    return [
        Section(
            "Duplicates",
            description,
            [*_render_cards("groups", groups.head(_MAX_GROUP_CARDS).to_dicts()), hint],
        )
    ]


def _build_confusion_sections(scenes: Scenes) -> list[Section]:
    cards = find_confusions(scenes, k=_MAX_PAIR_CARDS).to_dicts()
    for card in cards:
        merge = {"id": "*", "action": "rename", "label": card["other_label"], "new_label": card["label"]}
        card["csv_row"] = _format_csv_row(merge)
        card["sides"] = [
            {
                "label": card[f"{prefix}label"],
                "scene_count": card[f"{prefix}scenes"],
                "words": card[f"{prefix}words"],
                "spans": split_excerpt(
                    card[f"{prefix}example"] or "", card[f"{prefix}words"], _EXAMPLE_EXCERPT_LENGTH
                ),
            }
            for prefix in ("", "other_")
        ]
    description = (
        "The labels that are most alike, with the words that tell them apart, and the text of each that is "
        "most like the other's. Tick a pair to merge it."
    )
    hint = "The command “comodal audit SCENES --confusions FILE” writes more pairs."
    return [Section("Confusions", description, [*_render_cards("pairs", cards), hint])] if cards else []


def _render_cards(kind: str, cards: list[JsonObject]) -> list[Block]:
    """Render the cards of one `kind` in scenes.html. All but the first few are collapsed."""
    blocks: list[Block] = [render_template("scenes", kind=kind, cards=cards[:_EXPANDED_CARD_COUNT])]
    if remaining := cards[_EXPANDED_CARD_COUNT:]:
        blocks.append(
            Collapsible(f"The next {len(remaining)}", render_template("scenes", kind=kind, cards=remaining))
        )
    return blocks


def _format_csv_row(fix: JsonObject) -> str:
    """Return `fix` as an accepted line of a table of fixes."""
    cells = {column: fix.get(column) for column in _CSV_COLUMNS} | {"accept": "yes"}
    row = pl.DataFrame([cells], dict.fromkeys(_CSV_COLUMNS, pl.String))
    return row.select(escape_formulas(pl.col(column)).alias(column) for column in _CSV_COLUMNS).write_csv(
        include_header=False
    )


def split_excerpt(text: str, words: Iterable[str], length: int) -> list[str]:
    """Cut about `length` characters of `text` where it has the most of `words`, and split at those.

    Every second string of the result is one of `words`, as the text spells it.
    """
    alternatives = "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True))) or "(?!)"
    # \b would not match in a script without spaces.
    pattern = re.compile(rf"(?<![a-z0-9])({alternatives})(?![a-z0-9])", re.IGNORECASE)
    matches = [(match.start(), match[0].lower()) for match in pattern.finditer(text)]

    def count_words(start: int) -> int:
        return len({word for position, word in matches if start <= position <= start + length - len(word)})

    starts = [0, *(max(0, min(position - length // 5, len(text) - length)) for position, _ in matches[:100])]
    start = max(starts, key=count_words)
    excerpt = text[start : start + length]
    if start:
        excerpt = "…" + re.sub(r"^\S{0,20}\s", "", excerpt)
    if start + length < len(text):
        excerpt += "…"
    return pattern.split(excerpt)
