"""From images, audio and text to views and labels, through pretrained models."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import batched, compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError, check_minimum
from comodal.media.batches import ResumeCache, open_resume_cache, run_network_cached
from comodal.media.detector import Detector
from comodal.media.encoders import (
    DEFAULT_ENCODERS,
    load_encoder,
    load_recorded_encoder,
)
from comodal.media.hub import locate_model, resolve_model_name
from comodal.media.prompts import ROLES
from comodal.outputs import StrPath, lock_output, to_output
from comodal.progress import log

if TYPE_CHECKING:
    import polars as pl

    from comodal.media.inputs import MediaInputs, MediaLike
    from comodal.media.updates import PreviousOutput

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

_WRITE_BLOCK_ROWS = 4096


def encode(
    data: MediaLike,
    *,
    encoder: StrPath | None = None,
    layers: bool | None = None,
    output: StrPath | None = None,
    update: bool = False,
    force: bool = False,
    modality: str | None = None,
    role: str | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    id_column: str | None = None,
    text_column: str | None = None,
    batch_size: int | None = None,
    device: str = "cpu",
) -> View:
    """Encode images, audio or text as a view that records its encoder.

    Unreadable files are logged and skipped.

    Args:
        data: a directory or glob of images or audio, where a file's id is its relative path; a table of
            texts, as a file or any frame, where a text's id is its row's; a list of texts or of paths; or a
            dict of either by id.
        encoder: a Hugging Face name or a directory. Its code is never run.
            `comodal encode --help` lists the defaults.
        layers: follow each standard vector with pooled hidden layers, which improve a fitted space.
            By default True, unless `encoder` is given.
        output: a .parquet, .npz or .npy file to write. With one, an interrupted call resumes.
        update: bring an existing `output` in line with `data`, with the encoder and options that it records.
            Only new and changed items are encoded, and deleted ones are dropped.
        force: replace an existing `output`. With `update`, allow dropping most of its items.
        modality: "image", "audio" or "text", if it cannot be inferred from `data`.
        role: "document", the default, or "query": which prompt the texts get.
        query_prompt: the prefix of a query. By default it is the model's own.
        document_prompt: the prefix of a document. By default it is the model's own.
        id_column: the table's column of ids.
        text_column: the table's column of texts.
        batch_size: the number of items in one forward pass.
        device: cpu, cuda or cuda:N.
    """
    from comodal.data.view_writer import check_view_path, write_view
    from comodal.io.views.reader import read_view
    from comodal.media.inputs import collect_media_inputs
    from comodal.media.manifest import Manifest, hash_text, serialize_manifest
    from comodal.media.updates import read_previous_output

    for name, value, choices in (("modality", modality, DEFAULT_ENCODERS), ("role", role, ROLES)):
        if value is not None and value not in choices:
            raise UnknownNameError(name, value, choices)
    if batch_size is not None:
        check_minimum("batch size", batch_size, 1)
    prompt_options = {"query": query_prompt, "document": document_prompt}
    prompts = {name: prompt for name, prompt in prompt_options.items() if prompt is not None}
    model_name = None if encoder is None else resolve_model_name(str(encoder))
    data_path = data if isinstance(data, str | os.PathLike) else None
    with ExitStack() as stack:
        previous, output_file = None, None
        if output is not None:
            check_view_path(output)
            output_file = to_output(output, data_path, force=force)
            if update:
                stack.enter_context(lock_output(output_file))
                previous = read_previous_output(output_file)
            else:
                output_file.check_unused("--update to encode only the changes, --force to replace it")
        elif update:
            raise ComodalError("update needs an output; give the file to update")

        previous_manifest = Manifest() if previous is None else previous.manifest
        if previous is not None:
            previous.check_options(modality, role, prompts, layers)
            modality, role = previous.encoder["modality"], previous.encoder.get("role")
            id_column = id_column or previous_manifest.source.get("id_column")
            text_column = text_column or previous_manifest.source.get("text_column")
        inputs = collect_media_inputs(data, modality, id_column, text_column)
        if prompts and inputs.modality != "text":
            raise ComodalError(
                f"{inputs.name} holds {inputs.modality} files; omit the prompts, which are for text"
            )
        path_hash = None if data_path is None else hash_text(str(Path(data_path).expanduser().resolve()))
        manifest = Manifest({"path": path_hash, "id_column": id_column, "text_column": text_column})
        manifest.row_hashes = content_hashes = manifest.hash_inputs(inputs, previous_manifest)
        pending = _select_pending(inputs, content_hashes, {*previous_manifest.row_hashes, *manifest.errors})

        network = None
        if previous is None:
            model_name = model_name or DEFAULT_ENCODERS[inputs.modality]
            network = load_encoder(model_name, inputs.modality, device, role or "document", prompts)
            if layers or (layers is None and encoder is None):
                network.set_layers(network.select_layers())
        else:
            previous.check_dropped_rows(inputs.ids, manifest, inputs.name)
            identity = previous.encoder
            if pending or model_name not in (None, identity["model"]):
                network = load_recorded_encoder(identity, str(output), device, role or "document", model_name)
        cache = stack.enter_context(open_resume_cache(output_file))
        errors: dict[int, str] = {}
        if network is not None:
            network.batch_size = batch_size or network.batch_size
            identity = network.identity
            errors = run_network_cached(network, pending, cache, lambda row: row.tobytes())
            manifest.record_errors(errors, pending)
        manifest.row_hashes, ids = _drop_unreadable(inputs, content_hashes, manifest.errors | errors)

        if previous is not None:
            log.info(f"encoded {len(pending.keys() - errors.keys()):,} new or changed items")
            if identity == previous.encoder and previous.is_current(ids, manifest):
                return previous.view
            previous.check_dropped_rows(ids, manifest, inputs.name)
        blocks = _read_blocks(manifest.row_hashes, cache, previous)
        if output_file is None:
            return View(np.concatenate(list(blocks)), ids, inputs.name, encoder=identity)
        del previous  # `blocks` then closes the file before it is replaced, as Windows requires
        write_view(output_file, blocks, ids=ids, encoder=identity, manifest=serialize_manifest(manifest))
        return replace(read_view(output_file.path), ids=ids, encoder=identity)


def detect(
    data: MediaLike,
    *,
    detector: StrPath | None = None,
    output: StrPath | None = None,
    force: bool = False,
    threshold: float = 0.7,
    size: int | None = None,
    batch_size: int | None = None,
    device: str = "cpu",
) -> pl.DataFrame:
    """Label images with a pretrained detector. Returns the columns id, labels, scores and labelled_by.

    Args:
        data: a directory or glob of images, where an image's id is its relative path; or a list of paths.
        detector: a Hugging Face name or a directory. Its code is never run.
        output: a .parquet, .jsonl or .csv file to write. With one, an interrupted call resumes.
        force: replace an existing `output`.
        threshold: the minimum score of a label.
        size: the length in pixels to which an image's shorter edge is resized. By default it is the
            detector's own, with a limit on upscaling.
        batch_size: the number of images in one forward pass.
        device: cpu, cuda or cuda:N.
    """
    import polars as pl

    from comodal.io.table_writer import check_table_path, write_table
    from comodal.media.inputs import collect_media_inputs
    from comodal.media.manifest import Manifest

    if batch_size is not None:
        check_minimum("batch size", batch_size, 1)
    if output is not None:
        check_table_path(output)
        output = to_output(output, force=force)
        output.check_unused()
    inputs = collect_media_inputs(data, "image")
    model_name = str(detector or DEFAULT_DETECTOR)
    network = Detector(model_name, locate_model(model_name), device, threshold=threshold, size=size)
    network.batch_size = batch_size or network.batch_size
    manifest = Manifest()
    content_hashes = manifest.hash_inputs(inputs, Manifest())
    pending = _select_pending(inputs, content_hashes, set(manifest.errors))
    with open_resume_cache(output) as cache:
        errors = run_network_cached(network, pending, cache, lambda scores: json.dumps(scores).encode())
        keys, ids = _drop_unreadable(inputs, content_hashes, manifest.errors | errors)
        label_scores = [json.loads(cache[key]) for key in keys]
        table = pl.DataFrame({"id": ids}).with_columns(
            labels=pl.Series([list(row) for row in label_scores], dtype=pl.List(pl.String)),
            scores=pl.Series([list(row.values()) for row in label_scores], dtype=pl.List(pl.Float64)),
            labelled_by=pl.lit(f"model-labelled: {model_name}"),
        )
        if output is not None:
            write_table(table, output)
    return table


def _select_pending(inputs: MediaInputs, content_hashes: list[int], known_hashes: set[int]) -> dict[int, str]:
    """Return one item for each of `content_hashes` that is not in `known_hashes`."""
    return {
        key: item for key, item in zip(content_hashes, inputs.items, strict=True) if key not in known_hashes
    }


def _drop_unreadable(
    inputs: MediaInputs, content_hashes: list[int], errors: Mapping[int, str]
) -> tuple[list[int], pl.Series | None]:
    """Log the items whose content hash is in `errors`, and return the others' hashes and ids."""
    is_readable = [key not in errors for key in content_hashes]
    for key, item in zip(content_hashes, inputs.items, strict=True):
        if key in errors:
            log.warning(f"skipped {item}: {errors[key]}")
    item_count, skipped_count = len(is_readable), is_readable.count(False)
    if skipped_count == item_count:
        raise ComodalError(f"none of the {item_count:,} {inputs.modality} files in {inputs.name} is readable")
    if skipped_count:
        log.warning(f"skipped {skipped_count:,} of {item_count:,} files as unreadable")
    ids = None if inputs.ids is None else inputs.ids.filter(is_readable)
    return list(compress(content_hashes, is_readable)), ids


def _read_blocks(
    row_hashes: list[int], cache: ResumeCache, previous: PreviousOutput | None
) -> Iterator[np.ndarray]:
    """Yield the rows' vectors in blocks: from `previous` where it has the content, and else from `cache`."""
    previous_hashes = [] if previous is None else previous.manifest.row_hashes
    previous_rows = {key: row_index for row_index, key in enumerate(previous_hashes)}
    for keys in batched(row_hashes, _WRITE_BLOCK_ROWS, strict=False):
        vectors = {key: np.frombuffer(cache[key], np.float32) for key in keys if key not in previous_rows}
        reused_keys = [key for key in keys if key in previous_rows]
        if previous is not None and reused_keys:
            reused = previous.view[[previous_rows[key] for key in reused_keys]]
            vectors.update(zip(reused_keys, np.asarray(reused, np.float32), strict=True))
        yield np.stack([vectors[key] for key in keys])
