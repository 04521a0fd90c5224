"""Typed and uploaded queries in Python, and encoders that are declared or have moved."""

import pickle
import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from synthetic_spaces import WIDTHS, build_random_space, sample_normal
from tiny_networks import build_space_stub, generate_pixels

import comodal
from comodal.errors import ComodalError
from comodal.media import encoders
from comodal.media.item_lookup import find_row_texts
from comodal.media.queries import list_queries
from comodal.spaces.querying.query_encoding import encode_queries

torch = pytest.importorskip("torch", reason="needs the media extra")
Image = pytest.importorskip("PIL.Image", reason="needs the media extra")
soundfile = pytest.importorskip("soundfile", reason="needs the media extra")

TEXTS = [" ".join(np.random.default_rng(seed).choice(["a", "dog", "cat", "runs"], 9)) for seed in range(60)]


def fit_with_partners(view, **options):
    partners = np.asarray(view) @ np.random.default_rng(0).normal(size=(16, 5))
    return comodal.fit({"text": view, "other": partners}, method="linear", **options), {"other": partners}


def test_every_form_of_an_image_gives_its_vector_from_one_loaded_encoder(models, photos, monkeypatch):
    view, path, pixels = comodal.encode(photos, encoder=models.vit), photos / "a.png", generate_pixels(0)
    space = build_space_stub(image=view)
    encode_queries(space, "image", path)
    monkeypatch.setattr(encoders, "load_encoder", None)
    forms = [path, str(path), path.read_bytes(), Image.fromarray(pixels), pixels, pixels / 255]
    forms += [torch.tensor(pixels).permute(2, 0, 1), pixels.astype(float)]
    for queries in [*forms, BytesIO(path.read_bytes()), forms, np.stack([pixels] * 2)]:
        encoded = encode_queries(space, "image", queries)[1]
        np.testing.assert_allclose(encoded.vectors - view.vectors[0], 0, atol=1e-4)
    assert encoded.ids.to_list() == ["0", "1"]
    for query, message in [
        (b"junk", "known image format"),
        (pixels - 9.0, "normalisation"),
        (7, "PIL image"),
        (pixels.tolist(), "PIL image"),
    ]:
        with pytest.raises(ComodalError, match=message):
            encode_queries(space, "image", query)


def test_every_form_of_audio_gives_its_vector(models, tmp_path):
    samples = np.random.default_rng(0).integers(-9000, 9000, (3000, 2), np.int16)
    soundfile.write(path := tmp_path / "a.wav", samples, 8000)
    view = comodal.encode([path], encoder=models.wav2vec2)
    space = build_space_stub(sound=view)
    forms = [path, path.read_bytes(), (samples, 8000), (samples.T, 8000), soundfile.read(path)]
    forms += [(8000, samples), [samples, 8000.0]]
    for queries in [*forms, forms, (path, str(path))]:
        encoded = encode_queries(space, "audio", queries)[1]
        np.testing.assert_allclose(encoded.vectors - view.vectors[0], 0, atol=1e-4)
    with pytest.raises(ComodalError, match="sample rate"):
        encode_queries(space, "audio", samples)
    with pytest.raises(ComodalError, match="int64"):
        encode_queries(space, "audio", (samples.tolist(), 8000))


def test_columns_are_queries_but_tables_and_dicts_are_refused():
    for convert in (np.array, pd.Series, pl.Series, pa.array, iter):
        assert list_queries(convert(TEXTS), "text") == TEXTS
    assert list_queries(np.array("a dog"), "text") == ["a dog"]
    for convert in (dict, pd.DataFrame, pl.DataFrame, pa.table):
        with pytest.raises(ComodalError, match="a list or a column"):
            list_queries(convert({"caption": TEXTS}), "text")


def test_a_filter_takes_one_id_of_any_type_and_refuses_a_mask():
    space = build_random_space()
    gallery = space.open_gallery({"b": sample_normal(5, WIDTHS["b"])})
    for item_id in (3, np.int64(3), "3", Path("3")):
        assert gallery.filter(item_id).ids.to_list() == ["3"]
    with pytest.raises(ComodalError, match="boolean mask"):
        gallery.filter(np.arange(5) > 2)


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_the_matched_caption_is_found_in_a_table_that_has_changed(models, tmp_path, suffix):
    table = pl.DataFrame({"key": [f"photo{row % 20}" for row in range(60)], "words": TEXTS})
    path = tmp_path / f"captions{suffix}"
    view = comodal.encode(table, encoder=models.bert, output=path, id_column="key", text_column="words")
    space, _ = fit_with_partners(comodal.View(np.asarray(view), encoder=view.encoder))
    extended = pl.concat([table.head(1).with_columns(words=pl.lit("not encoded yet")), table])
    for texts in (table, table.reverse(), extended, table.rename({"key": "id", "words": "text"})):
        results = space.search(text=TEXTS, gallery={"text": path}, texts=texts, k=1)
        assert results["text"].to_list() == TEXTS
    assert find_row_texts(view[::-1], table.reverse()).to_list() == TEXTS[::-1]


def test_a_file_that_is_renamed_during_an_update_is_encoded_by_the_next(models, tmp_path, monkeypatch):
    (directory := tmp_path / "photos").mkdir()
    for seed in range(3):
        Image.fromarray(generate_pixels(seed)).save(directory / f"{seed}.png")
    options = {"encoder": models.vit, "output": tmp_path / "photos.npz", "update": True}

    def rename_and_load(*arguments):
        (directory / "2.png").rename(directory / "moved.png")
        return encoders.load_encoder(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("comodal.api.encode.load_encoder", rename_and_load)
        assert len(comodal.encode(directory, **options)) == 2
    assert comodal.encode(directory, **options).ids.to_list() == ["0.png", "1.png", "moved.png"]


def test_a_declared_encoder_equals_a_recorded_one(cli, models, tmp_path):
    view = comodal.encode(TEXTS, encoder=models.bert)
    recorded, gallery = fit_with_partners(view)
    expected = recorded.search(text=TEXTS[:2], gallery=gallery, k=3)
    assert expected["item"][0] == "0"
    assert_frame_equal(
        pickle.loads(pickle.dumps(recorded)).search(text=TEXTS[:2], gallery=gallery, k=3), expected
    )

    undeclared, _ = fit_with_partners(view.vectors)
    with pytest.raises(ComodalError, match="--encoder NAME=MODEL"):
        undeclared.search(text="a dog", gallery=gallery)
    with pytest.raises(ComodalError, match="gives 16 columns, but 'other' has 5"):
        undeclared.set_encoder("other", models.bert)
    with pytest.raises(ComodalError, match="several modalities"):
        undeclared.set_encoder("other", models.clip)
    undeclared.set_encoder("text", models.bert)
    np.save(tmp_path / "text.npy", view.vectors)
    np.save(tmp_path / "other.npy", gallery["other"])
    specs = [f"{name}={tmp_path / name}.npy" for name in ("text", "other")]
    cli("fit", *specs, "--method", "linear", "--encoder", f"text={models.bert}", "-o", tmp_path / "space")
    for space in (undeclared, comodal.load(tmp_path / "space")):
        assert_frame_equal(space.search(text=TEXTS[:2], gallery=gallery, k=3), expected, abs_tol=1e-3)


def test_queries_are_normalised_if_the_declared_vectors_were(models):
    vectors = comodal.encode(TEXTS, encoder=models.bert).vectors
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    space, _ = fit_with_partners(vectors, encoders={"text": models.bert})
    np.testing.assert_allclose(encode_queries(space, "text", TEXTS[0])[1].vectors[0], vectors[0], atol=1e-4)


def test_a_moved_model_is_found_and_another_is_refused(cli, models, tmp_path):
    directory = shutil.copytree(models.bert, tmp_path / "old")
    space, gallery = fit_with_partners(comodal.encode(TEXTS, encoder=directory))
    space.save(tmp_path / "space")
    np.save(tmp_path / "other.npy", gallery["other"])
    search = ["search", tmp_path / "space", "--text", "a dog", "--gallery", f"other={tmp_path}/other.npy"]
    expected = cli(*search).out
    moved = directory.rename(tmp_path / "new")
    assert "say where it is with --encoder" in cli(*search, fails=True).err
    assert cli(*search, "--encoder", f"text={moved}").out == expected
    type(models.networks["bert"])(models.networks["bert"].config).save_pretrained(moved)
    assert "another model" in cli(*search, "--encoder", f"text={moved}", fails=True).err
