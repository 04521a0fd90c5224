"""Example queries with their hits and misses marked (AlignXpert, Figure 4)."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array

from comodal.report.page import Block, Collapsible, Section, Titled, render_template
from comodal.report.previews import RowPreviews, get_modality, render_data_url
from comodal.spaces.evaluation.retrieval import sample_rows
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.search import find_nearest
from comodal.storage import JsonObject

_QUERY_COUNT = 4
_RESULT_COUNT = 5
_MAX_DIRECTIONS = 6
_EXPANDED_DIRECTIONS = 2
_MAX_PARTNER_RANK = 100


class Direction(NamedTuple):
    """Two views and their correct pairs: row `queries[i]` of `source` and row `partners[i]` of `target`."""

    source: ProjectedView
    target: ProjectedView
    queries: np.ndarray
    partners: np.ndarray

    def build_partner_mask(self, pair_indices: np.ndarray) -> np.ndarray:
        """Return a square mask over `pair_indices`: pair i's query is a partner of pair j's target row."""
        adjacency = coo_array((np.ones(len(self.queries), bool), (self.queries, self.partners))).tocsr()
        return adjacency[self.queries[pair_indices]][:, self.partners[pair_indices]].toarray()


def build_examples_section(directions: list[Direction], previews: RowPreviews, seed: int) -> Section:
    """Build the section for the first of `directions`, which is sorted by recall."""
    blocks: list[Block] = []
    for index, direction in enumerate(directions[:_MAX_DIRECTIONS]):
        rows = sample_rows(np.unique(direction.queries), _QUERY_COUNT, seed + index)
        markup = render_template("examples", examples=_build_examples(direction, rows, previews))
        block_class = Titled if index < _EXPANDED_DIRECTIONS else Collapsible
        blocks.append(block_class(f"{direction.source.name} → {direction.target.name}", markup))
    if len(directions) > _MAX_DIRECTIONS:
        blocks.append(
            f"These are the {_MAX_DIRECTIONS} of {len(directions)} directions with the best recall."
        )
    modalities = {get_modality(direction.source) for direction in directions}
    for modality, by_view in (("image", previews.images), ("text", previews.texts)):
        if modality in modalities and not by_view:
            blocks.append(f"The {modality}s are shown as their ids. Give --{modality}s to see them.")
    return Section(
        "Example queries",
        f"Queries picked at random, each with its first {_RESULT_COUNT} results. A green frame and a tick "
        "mark the query's own partner; a cross marks any other item, however alike.",
        blocks,
    )


def _build_examples(direction: Direction, rows: np.ndarray, previews: RowPreviews) -> list[JsonObject]:
    """Return the template's context for each query in `rows`: its card, its partner's rank, its results."""
    source, target = direction.source, direction.target

    def build_card(view: ProjectedView, row: int) -> JsonObject:
        paths, texts = previews.images.get(view.name), previews.texts.get(view.name)
        return {
            "id": view.get_ids(np.array([row])).item(),
            "view": view.name,
            "thumbnail": None if paths is None else render_data_url(paths[row]),
            "text": None if texts is None else texts[row],
        }

    examples = []
    for table in find_nearest(source, target, rows, _MAX_PARTNER_RANK, hub_correction=True):
        for (row,), matches in table.group_by("query", maintain_order=True):
            partner_ids = target.get_ids(direction.partners[direction.queries == row])
            results = matches.with_columns(hit=matches["item"].is_in(partner_ids.implode()))
            result_cards = [
                build_card(target, result["row"]) | result
                for result in results.head(_RESULT_COUNT).iter_rows(named=True)
            ]
            query_card = build_card(source, row)
            partner_ranks = results.filter("hit")["rank"]
            rank = f"#{partner_ranks[0]}" if len(partner_ranks) else f"> {_MAX_PARTNER_RANK}"
            examples.append({"query": query_card, "rank": rank, "results": result_cards})
    return examples
