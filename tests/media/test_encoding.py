"""`encode` and `detect` on tiny random networks, which need no download."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from tiny_networks import build_space_stub, generate_pixels

import comodal
from comodal.errors import ComodalError
from comodal.media.audio import read_windows
from comodal.media.images import ImageEncoder, read_image
from comodal.media.inputs import collect_media_inputs
from comodal.media.network import Network
from comodal.spaces.querying.query_encoding import encode_queries

torch = pytest.importorskip("torch", reason="needs the media extra")
transformers = pytest.importorskip("transformers", reason="needs the media extra")
Image = pytest.importorskip("PIL.Image", reason="needs the media extra")
soundfile = pytest.importorskip("soundfile", reason="needs the media extra")


def test_images_are_oriented_opaque_and_eight_bit(tmp_path):
    rgb, grey = generate_pixels(0), generate_pixels(1)[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    Image.fromarray(grey.astype(np.float32) / 255).save(tmp_path / "float.tif")
    Image.fromarray(np.dstack([rgb, 0 * grey])).save(tmp_path / "transparent.png")
    np.testing.assert_array_equal(read_image(tmp_path / "rotated.png"), rgb)
    for name in ("grey.png", "16-bit.png", "float.tif"):
        np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([grey] * 3))
    assert np.min(read_image(tmp_path / "transparent.png")) == 255


def test_a_directory_gives_class_tokens_by_path_and_skips_unreadable_files(cli, models, photos, tmp_path):
    (photos / "broken.jpg").write_text("not a photo")
    (photos / "truncated.png").write_bytes((photos / "a.png").read_bytes()[:200])
    (photos / "._a.png").write_text("hidden")
    result = cli("encode", photos, "--encoder", models.vit, "-o", tmp_path / "out.parquet")
    assert "broken.jpg" in result.err and "truncated.png" in result.err and "2 of 7" in result.err
    view = comodal.read_view(tmp_path / "out.parquet")
    assert view.ids.to_list() == ["a.png", "b.PNG", "c.png", "d.png", "trip/a.png"]
    assert (view.encoder["model"], view.encoder["modality"]) == (str(models.vit), "image")
    inputs = models.processor([generate_pixels(seed) for seed in range(5)], return_tensors="pt")
    expected = models.networks["vit"].vit(**inputs).last_hidden_state[:, 0]
    np.testing.assert_allclose(view.vectors, expected.detach(), atol=1e-5)
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "out.parquet"}


def test_a_dual_encoder_gives_its_projection(models, photos):
    inputs = models.processor(generate_pixels(0), return_tensors="pt")
    expected = models.networks["clip"].get_image_features(**inputs).pooler_output
    view = comodal.encode([photos / "a.png"], encoder=models.clip)
    np.testing.assert_allclose(view.vectors, expected.detach(), atol=1e-5)


def test_bfloat16_gives_nearly_the_same_vectors(models, photos, monkeypatch):
    for data, encoder in ((photos, models.vit), (["a dog"], models.bert)):
        monkeypatch.setattr(Network, "_supports_bfloat16", lambda _: False)
        full = comodal.encode(data, encoder=encoder)
        monkeypatch.setattr(Network, "_supports_bfloat16", lambda _: True)
        half = comodal.encode(data, encoder=encoder)
        assert half.encoder == full.encoder
        assert 0 < np.abs(half.vectors - full.vectors).max() < 0.1


def test_an_interrupted_run_resumes_and_detects_a_changed_file(models, photos, tmp_path, monkeypatch):
    run_batch, sizes = ImageEncoder.run_batch, []

    def interrupt_third_batch(self, batch):
        sizes.append(len(batch))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return run_batch(self, batch)

    monkeypatch.setattr(ImageEncoder, "run_batch", interrupt_third_batch)
    options = {"encoder": models.vit, "output": tmp_path / "out.npz"}
    with pytest.raises(KeyboardInterrupt):
        comodal.encode(photos, batch_size=2, **options)
    assert not options["output"].exists()
    Image.fromarray(generate_pixels(9, (9, 9, 3))).save(photos / "a.png")
    resumed = comodal.encode(photos, **options)
    assert sizes == [2, 2, 1, 2]
    np.testing.assert_allclose(resumed.vectors, comodal.encode(photos, encoder=models.vit).vectors, atol=1e-5)


def test_a_text_has_the_id_of_its_row(models, tmp_path, caplog):
    table = pd.DataFrame(
        {"Image": ["007", "007", "b", "c"], "Caption": ["a dog runs", "cat", " ", "a dog runs"]}
    )
    table.to_csv(tmp_path / "captions.txt", index=False)
    frame = pl.DataFrame(table.to_dict("list"))
    pandas_frames = (table, table.set_index("Image"), table.set_index("Image").rename_axis("photo"))
    for data in (tmp_path / "captions.txt", *pandas_frames, frame, frame.lazy(), frame.to_arrow()):
        view = comodal.encode(data, encoder=models.bert)
        assert view.ids.to_list() == ["007", "007", "c"]
    assert "1 rows without text" in caplog.text
    for vector, text in zip(view.vectors, ["a dog runs", "cat", "a dog runs"], strict=True):
        states = models.networks["bert"](**models.tokenizer(text, return_tensors="pt")).last_hidden_state
        np.testing.assert_allclose(vector, states[0].mean(0).detach(), atol=1e-5)


@pytest.mark.parametrize("id_columns", [("id", "image_id"), ("path", "file_name"), ("filename",)])
def test_texts_have_the_same_ids_as_scenes_and_views(id_columns, tmp_path):
    frame = pl.DataFrame({column: [f"{column}-1", f"{column}-2"] for column in id_columns})
    captions = frame.with_columns(caption=pl.Series(["a dog", "a cat"]))
    captions.write_csv(tmp_path / "captions.csv")
    frame.with_columns(vector=pl.Series([[0.5], [1.5]])).write_parquet(tmp_path / "vectors.parquet")
    expected = frame[id_columns[-1]].to_list()
    assert comodal.read_scenes(tmp_path / "captions.csv").collect()["id"].to_list() == expected
    assert comodal.read_view(tmp_path / "vectors.parquet").ids.to_list() == expected
    for data in (tmp_path / "captions.csv", captions, captions.to_pandas()):
        assert collect_media_inputs(data).ids.to_list() == expected


def test_options_select_the_columns_of_a_frame():
    frame = pl.DataFrame({"Ref": [7, 8], "Blurb": [["a dog", "a cat"], ["runs"]]})
    for data in (frame, frame.lazy(), frame.to_pandas(), frame.to_arrow()):
        inputs = collect_media_inputs(data, id_column="Ref", text_column="Blurb")
        assert (inputs.ids.to_list(), inputs.items) == (["7", "7", "8"], ["a dog", "a cat", "runs"])
    with pytest.raises(ComodalError, match="no column of texts"):
        collect_media_inputs(frame)


def test_a_download_error_names_its_cause(monkeypatch):
    def fail_download(*arguments, **options):
        raise FileNotFoundError("not in the cache") from OverflowError("timeout is too large")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail_download)
    with pytest.raises(ComodalError, match="OverflowError: timeout is too large"):
        comodal.encode(["a dog"], encoder="publisher/model")


def test_a_list_cell_gives_one_row_for_each_text(models, tmp_path):
    (tmp_path / "scenes.jsonl").write_text('{"id": 7, "texts": ["a dog", "a cat"]}\n{"id": 8, "texts": []}\n')
    (tmp_path / "words.txt").write_text("a dog\na cat\n")
    scenes, lines = (
        comodal.encode(tmp_path / name, encoder=models.bert) for name in ("scenes.jsonl", "words.txt")
    )
    assert (scenes.ids.to_list(), lines.ids.to_list()) == (["7", "7"], ["a dog", "a cat"])
    np.testing.assert_array_equal(scenes.vectors, lines.vectors)


def test_audio_is_mono_at_the_models_rate_in_equal_windows(tmp_path):
    def generate_tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(3 * rate) / rate) / 4

    soundfile.write(
        tmp_path / "a.flac", np.stack([2 * generate_tone(44100), 0 * generate_tone(44100)], axis=1), 44100
    )
    windows = list(read_windows(tmp_path / "a.flac", 16000, 2))
    assert list(map(len, windows)) == [24000, 24000]
    np.testing.assert_allclose(windows[1][500:-500], generate_tone(16000)[24500:-500], atol=1e-3)


def test_long_audio_is_the_mean_of_its_windows(models, tmp_path):
    halves = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 6 * 16000))
    recordings = {"a": halves[0], "b": halves[1], "both": halves.ravel(), "click": halves[0, :5], "empty": []}
    for name, samples in recordings.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16000)
    view = comodal.encode(tmp_path, encoder=models.wav2vec2)
    assert view.ids.to_list() == ["a.wav", "b.wav", "both.wav", "click.wav"]
    np.testing.assert_allclose(view.vectors[2], view.vectors[:2].mean(axis=0), atol=1e-5)


def test_the_fingerprint_depends_on_the_weights_and_not_on_the_files(models, photos, tmp_path):
    def compute_fingerprint(network):
        for part in (network, models.processor):
            part.save_pretrained(tmp_path / "copy")
        return comodal.encode(photos / "a.png", encoder=tmp_path / "copy").encoder["fingerprint"]

    original = comodal.encode(photos / "a.png", encoder=models.vit).encoder["fingerprint"]
    headless = transformers.AutoModel.from_pretrained(models.vit)
    assert compute_fingerprint(headless) == original
    headless.layernorm.bias.data[0] += 1e-3
    assert compute_fingerprint(headless) != original


def test_queries_are_encoded_as_the_view_was(models, photos):
    images, texts = comodal.encode(photos, encoder=models.vit), comodal.encode(["a cat"], encoder=models.bert)
    space = build_space_stub(photo=images, caption=texts)
    for modality, query, name, view in [
        ("image", photos / "a.png", "photo", images),
        ("text", "a cat", "caption", texts),
    ]:
        view_name, encoded = encode_queries(space, modality, [str(query)])
        assert (view_name, encoded.ids[0]) == (name, str(query))
        np.testing.assert_allclose(encoded.vectors[0], view.vectors[0], atol=1e-4)
    with pytest.raises(ComodalError, match="no audio encoder"):
        encode_queries(space, "audio", ["a.wav"])
    with pytest.raises(ComodalError, match="all take text"):
        encode_queries(build_space_stub(a=texts, b=texts), "text", ["a"])
    texts.encoder["fingerprint"] = "another"
    with pytest.raises(ComodalError, match="has changed"):
        encode_queries(space, "text", ["a"])


def test_a_text_query_to_a_bert_model_does_not_import_torch(models):
    space = {"encoders": {"text": comodal.encode(["a"], encoder=models.bert).encoder}}
    code = (
        "import sys; from comodal.spaces.querying.query_encoding import encode_queries;"
        f"encode_queries(type('Space', (), {space})(), 'text', ['a dog']);"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_detected_labels_are_marked_and_can_be_learned_from(cli, models, photos, tmp_path):
    labels = tmp_path / "labels.csv"
    cli("detect", photos, "--detector", models.yolos, "--threshold", 0.01, "-o", labels)
    table = pl.read_csv(labels)
    assert table.columns == ["id", "labels", "scores", "labelled_by"]
    assert table["labelled_by"].str.starts_with("model-labelled").all()
    assert set(comodal.read_scenes(labels).collect()["labels"].explode()) <= {"cup", "dog"}
    assert json.loads(table["labels"][0])
    assert comodal.detect(photos, detector=models.yolos, threshold=0.99)["labels"].to_list() == [[]] * 5


def test_a_models_own_code_is_never_run(models, photos, tmp_path):
    directory = tmp_path / "custom"
    models.processor.save_pretrained(directory)
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(ComodalError, match="its own code"):
        comodal.encode(photos, encoder=directory)
    (directory / "preprocessor_config.json").unlink()
    (directory / "modules.json").write_text(json.dumps([{"name": "0", "path": "", "type": "own.Model"}]))
    with pytest.raises(ComodalError, match="its own code"):
        comodal.encode(["a"], encoder=directory)
    assert not (tmp_path / "ran").exists()


def test_invalid_requests_print_one_error_line(cli, models, photos, tmp_path, monkeypatch):
    def get_error_line(*arguments):
        (line,) = cli(*arguments, "-o", tmp_path / "out.parquet", fails=True).err.splitlines()
        return line

    assert "encodes text, not image" in get_error_line("encode", photos, "--encoder", models.bert)
    assert "cannot get the model" in get_error_line("encode", photos, "--encoder", tmp_path / "no" / "such")
    assert "no config.json" in get_error_line("encode", photos, "--encoder", photos)
    assert "holds no audio files" in get_error_line("encode", photos, "--modality", "audio")
    assert "unknown device" in get_error_line("encode", photos, "--encoder", models.vit, "--device", "gpu")
    assert "does not detect objects" in get_error_line("detect", photos, "--detector", models.vit)
    assert "threshold" in get_error_line("detect", photos, "--detector", models.yolos, "--threshold", "nan")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "'media' extra" in get_error_line("encode", photos, "--encoder", models.vit)
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


def test_a_dict_gives_its_values_with_its_keys_as_ids(photos):
    for data in ({7: "a dog", 8: ["a cat", "runs"]}, {"id": [7, 8, 8], "text": ["a dog", "a cat", "runs"]}):
        inputs = collect_media_inputs(data)
        assert (inputs.ids.to_list(), inputs.items) == (["7", "8", "8"], ["a dog", "a cat", "runs"])
    inputs = collect_media_inputs({"first": str(photos / "a.png")})
    assert (inputs.modality, inputs.ids.to_list()) == ("image", ["first"])


def test_strings_that_name_media_files_are_paths(photos):
    paths = [str(photos / "a.png"), str(photos / "c.png")]
    assert collect_media_inputs(paths).modality == "image"
    assert collect_media_inputs(paths, "text").modality == "text"
    assert collect_media_inputs(["a dog", "see dog.png"]).modality == "text"
    for ambiguous in (["missing.png"], [*paths, "a dog"]):
        with pytest.raises(ComodalError, match="look like paths"):
            collect_media_inputs(ambiguous)


def test_a_download_timeout_fits_a_socket_poll(models, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: models.bert)
    comodal.encode(["a dog"], encoder="publisher/model")
    assert constants.HF_HUB_ETAG_TIMEOUT * 1000 < 2**31
