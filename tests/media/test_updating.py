"""`encode --update`, and when `encode` and `detect` may replace a file."""

import os
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from tiny_networks import generate_pixels

import comodal
from comodal.errors import ComodalError
from comodal.media.images import ImageEncoder
from comodal.media.texts import TextEncoder

Image = pytest.importorskip("PIL.Image", reason="needs the media extra")


@pytest.fixture
def batch_sizes(monkeypatch):
    """The length of each batch that an encoder runs."""
    sizes = []
    for encoder_class in (ImageEncoder, TextEncoder):

        def record_batch(self, batch, run_batch=encoder_class.run_batch):
            sizes.append(len(batch))
            return run_batch(self, batch)

        monkeypatch.setattr(encoder_class, "run_batch", record_batch)
    return sizes


def save_photo(path, seed):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(generate_pixels(seed)).save(path)


def check_equal_views(actual, expected):
    assert actual.get_ids().to_list() == expected.get_ids().to_list()
    assert actual.encoder == expected.encoder
    np.testing.assert_allclose(actual.vectors, expected.vectors, atol=1e-4)


@pytest.mark.parametrize("suffix", ["parquet", "npz"])
def test_an_update_encodes_only_new_and_changed_files(suffix, cli, models, photos, tmp_path, batch_sizes):
    output = tmp_path / f"library.{suffix}"
    cli("encode", photos, "--encoder", models.vit, "-o", output, "--update")
    save_photo(photos / "new.png", 10)
    status = (photos / "a.png").stat()
    save_photo(photos / "a.png", 11)
    os.utime(photos / "a.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    (photos / "c.png").unlink()
    (photos / "d.png").rename(photos / "renamed.png")
    (photos / "b.PNG").touch()
    batch_sizes.clear()
    cli("encode", photos, "-o", output, "--update")
    assert sum(batch_sizes) == 2
    check_equal_views(comodal.read_view(output), comodal.encode(photos, encoder=models.vit))


def test_an_update_without_changes_loads_no_model_and_writes_nothing(models, photos, tmp_path):
    output = tmp_path / "library.parquet"
    (photos / "broken.jpg").write_text("not a photo")
    (photos / "dangling.jpg").symlink_to("missing.jpg")
    comodal.encode(photos, encoder=models.vit, output=output)
    modification_time = output.stat().st_mtime_ns
    code = (
        "import sys, comodal; view = comodal.encode(sys.argv[1], output=sys.argv[2], update=True);"
        "sys.exit('torch' in sys.modules or len(view) != 5)"
    )
    subprocess.run([sys.executable, "-c", code, photos, output], check=True)
    assert output.stat().st_mtime_ns == modification_time


def test_an_update_of_texts_keeps_its_columns_role_and_prompts(models, tmp_path, batch_sizes):
    options = {"id_column": "Ref", "text_column": "Blurb", "role": "query", "query_prompt": "cat "}
    table, output = tmp_path / "texts.csv", tmp_path / "texts.parquet"
    pl.DataFrame({"Ref": [1, 1, 2, 3], "Blurb": ["a", "dog", "cat", "runs"]}).write_csv(table)
    comodal.encode(table, encoder=models.bert, output=output, **options)
    pl.DataFrame({"Ref": [4, 1, 1, 2], "Blurb": ["a cat", "dog", "a", "cat runs"]}).write_csv(table)
    batch_sizes.clear()
    updated = comodal.encode(table, output=output, update=True)
    assert batch_sizes == [2]
    check_equal_views(updated, comodal.encode(table, encoder=models.bert, **options))
    with pytest.raises(ComodalError, match="--role 'query', not 'document'"):
        comodal.encode(table, output=output, update=True, role="document")


@pytest.mark.parametrize("names", [["x.png"], ["a.png", "b.PNG", "c.png", "d.png"]])
def test_another_directory_replaces_the_output_only_with_force(names, cli, models, photos, tmp_path):
    output, february = tmp_path / "library.parquet", tmp_path / "february"
    comodal.encode(photos, encoder=models.vit, output=output)
    original = output.read_bytes()
    for seed, name in enumerate(names, 10):
        save_photo(february / name, seed)
    assert "--update" in cli("encode", february, "--encoder", models.vit, "-o", output, fails=True).err
    assert "lacks 5 of the 5 items" in cli("encode", february, "-o", output, "--update", fails=True).err
    assert output.read_bytes() == original
    cli("encode", february, "-o", output, "--update", "--force")
    assert comodal.read_view(output).ids.to_list() == names
    assert len(comodal.encode(photos, encoder=models.vit, output=output, force=True)) == 5


def test_an_update_refuses_to_drop_most_items_as_unreadable(models, photos, tmp_path):
    comodal.encode(photos, encoder=models.vit, output=tmp_path / "out.npz")
    for name in ("a.png", "c.png", "d.png"):
        (photos / name).write_bytes(b"")
    with pytest.raises(ComodalError, match="lacks 3 of the 5"):
        comodal.encode(photos, output=tmp_path / "out.npz", update=True)


def test_an_interrupted_update_keeps_the_output_and_resumes(
    models, photos, tmp_path, monkeypatch, batch_sizes
):
    output = tmp_path / "library.parquet"
    comodal.encode(photos, encoder=models.vit, output=output)
    original = output.read_bytes()
    save_photo(photos / "new.png", 10)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        comodal.encode(photos, output=output, update=True)
    assert output.read_bytes() == original
    batch_sizes.clear()
    updated = comodal.encode(photos, output=output, update=True)
    assert not batch_sizes
    check_equal_views(updated, comodal.encode(photos, encoder=models.vit))


def test_an_update_takes_a_moved_model_and_moved_photos_but_no_other_model(models, photos, tmp_path):
    output = tmp_path / "library.parquet"
    comodal.encode(photos, encoder=models.vit, output=output)
    with pytest.raises(ComodalError, match="omit --encoder"):
        comodal.encode(photos, encoder=models.clip, output=output, update=True)
    moved_model, moved_photos = (
        shutil.copytree(models.vit, tmp_path / "model"),
        photos.rename(tmp_path / "moved"),
    )
    comodal.encode(moved_photos, encoder=moved_model, output=output, update=True)
    check_equal_views(comodal.read_view(output), comodal.encode(moved_photos, encoder=moved_model))


def test_an_update_needs_a_recorded_encoder_but_no_manifest(models, photos, tmp_path):
    view = comodal.encode(photos, encoder=models.vit)
    view[:3].save(tmp_path / "older.parquet")
    check_equal_views(comodal.encode(photos, output=tmp_path / "older.parquet", update=True), view)
    np.savez(tmp_path / "other.npz", vectors=view.vectors)
    with pytest.raises(ComodalError, match="not an output of"):
        comodal.encode(photos, output=tmp_path / "other.npz", update=True)


def test_detect_replaces_its_output_only_with_force(cli, models, photos, tmp_path):
    arguments = ["detect", photos, "--detector", models.yolos, "-o", tmp_path / "labels.csv"]
    cli(*arguments)
    assert "--force" in cli(*arguments, fails=True).err
    cli(*arguments, "--force")


def test_photos_of_one_name_in_two_directories_have_distinct_ids(cli, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, month in enumerate(["january", "february"]):
        save_photo(tmp_path / month / "a.png", seed)
    for inputs in (["february", "january"], ["*/a.png"], ["."], ["february/a.png", "january/a.png"]):
        cli("encode", *inputs, "--encoder", models.vit, "-o", "out.parquet", "--force")
        assert comodal.read_view("out.parquet").ids.to_list() == ["february/a.png", "january/a.png"]


def test_a_csv_output_is_a_table_and_cannot_be_updated(models, photos, tmp_path):
    view = comodal.encode(photos, encoder=models.vit, output=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("id,dim_0,")
    np.testing.assert_allclose(view, comodal.encode(photos, encoder=models.vit), atol=1e-6)
    with pytest.raises(ComodalError, match="cannot hold"):
        comodal.encode(photos, output=tmp_path / "out.csv", update=True)
