"""Loading and merging models of either kind."""

from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from comodal.errors import ComodalError
from comodal.outputs import StrPath, to_output
from comodal.progress import log
from comodal.storage import ModelFile, lock_model, read_model_kind

if TYPE_CHECKING:
    from comodal.concepts.graph import ConceptGraph
    from comodal.spaces.space import Space

type Model = ConceptGraph | Space


def load(path: StrPath) -> Model:
    """Open a saved graph or space."""
    if read_model_kind(path) == "graph":
        from comodal.concepts.graph import ConceptGraph

        return ConceptGraph.load(path)
    from comodal.spaces.space import Space

    return Space.load(path)


def merge(models: Iterable[StrPath | Model], output: StrPath | None = None, *, force: bool = False) -> Model:
    """Add up graphs, or updatable spaces, as if one run had seen all their inputs.

    Args:
        models: models of one kind, or their files. They need equal settings and share no scene or item.
        output: where to save the result.
        force: replace `output` if it exists. It may then be one of the models, and if it already holds
            the others, as after an interrupted attempt at the same merge, it is returned unchanged.
    """
    from comodal.concepts.graph import ConceptGraph
    from comodal.fitting.pipeline import merge_spaces
    from comodal.spaces.space import Space

    with nullcontext() if output is None else lock_model(output):
        if output is not None:
            to_output(output, force=force).check_unused()
        models = list(models)
        loaded = [model if isinstance(model, ConceptGraph | Space) else load(model) for model in models]
        graphs = [model for model in loaded if isinstance(model, ConceptGraph)]
        spaces = [model for model in loaded if isinstance(model, Space)]
        if len(loaded) < 2 or (graphs and spaces):
            raise ComodalError("merge takes two or more graphs, or two or more updatable spaces")
        paths = [
            None if isinstance(model, ConceptGraph | Space) else Path(model).resolve() for model in models
        ]
        output_path = None if output is None else Path(output).resolve()
        if output_path is not None and paths.count(output_path) == 1:
            target_index = paths.index(output_path)
            if _holds_graphs(graphs, paths, target_index) if graphs else _holds_spaces(spaces, target_index):
                log.info(f"already merged: {output} holds the other models, and is unchanged")
                return loaded[target_index]
        merged: Model
        if spaces:
            merged = merge_spaces(spaces)
        else:
            merged = graphs[0].merge(*graphs[1:])
            if output_path is not None and output_path in paths:
                _record_merged_files(merged, [path for path in paths if path and path != output_path])
        if output is not None:
            merged.save(to_output(output, force=force))
    return merged


def _read_checksum(path: Path) -> str:
    with closing(ModelFile(path)) as file:
        return file.checksum


def _record_merged_files(graph: ConceptGraph, paths: Sequence[Path]) -> None:
    from comodal.concepts.counting.counts import Counts

    counts = graph.counts
    checksums = (*counts.history.merged_checksums, *map(_read_checksum, paths))
    history = replace(counts.history, merged_checksums=checksums)
    graph.counts = Counts(counts.settings, counts.tables, counts.sources, history)


def _holds_graphs(graphs: Sequence[ConceptGraph], paths: Sequence[Path | None], target_index: int) -> bool:
    """Return whether the files of all the other graphs have been merged into `graphs[target_index]`."""
    checksums = graphs[target_index].counts.history.merged_checksums
    other_paths = [*paths[:target_index], *paths[target_index + 1 :]]
    return all(path is not None and _read_checksum(path) in checksums for path in other_paths)


def _holds_spaces(spaces: Sequence[Space], target_index: int) -> bool:
    """Return whether `spaces[target_index]` has every item of the other spaces, and more."""
    import numpy as np

    from comodal.fitting.incremental import restore_training_set

    others = list(map(restore_training_set, spaces))
    target = others.pop(target_index)
    digests = {source.digest for source in target.provenance.sources}
    for other in others:
        if len(other.content_hashes) == other.item_count:
            is_held = np.isin(other.content_hashes, target.content_hashes).all()
        else:  # format 1 stored no content hashes
            sources = other.provenance.sources
            is_held = bool(sources) and all(source.digest in digests for source in sources)
        if not is_held or other.item_count >= target.item_count:
            return False
    return True
