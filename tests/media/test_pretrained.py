"""Each family of real model on a few files. They are downloaded by name."""

import numpy as np
import polars as pl
import pytest
from tiny_networks import build_space_stub

import comodal
from comodal.spaces.querying.query_encoding import encode_queries

torch = pytest.importorskip("torch", reason="needs the media extra")
transformers = pytest.importorskip("transformers", reason="needs the media extra")
Image = pytest.importorskip("PIL.Image", reason="needs the media extra")
soundfile = pytest.importorskip("soundfile", reason="needs the media extra")


@pytest.mark.parametrize(
    ("name", "width"),
    [("facebook/dinov2-small", 384), ("microsoft/resnet-50", 2048), ("google/vit-base-patch16-224", 768)],
)
def test_image_vectors_equal_the_classifier_input(name, width, tmp_path, fetch_model):
    from sklearn.datasets import load_sample_image

    directory, photo = fetch_model(name), load_sample_image("flower.jpg")
    Image.fromarray(photo).save(tmp_path / "a.png")
    view = comodal.encode(tmp_path, encoder=name)
    classifier, classifier_inputs = (
        transformers.AutoModelForImageClassification.from_pretrained(directory),
        [],
    )
    classifier.classifier.register_forward_pre_hook(
        lambda _, inputs: classifier_inputs.append(inputs[0].flatten(1))
    )
    with torch.no_grad():
        classifier(
            **transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")(
                photo, return_tensors="pt"
            )
        )
    assert view.width == width
    np.testing.assert_allclose(view.vectors, classifier_inputs[0][:, :width], atol=1e-3)


def test_minilm_equals_sentence_transformers_by_name_by_directory_and_in_numpy(
    tmp_path, monkeypatch, fetch_model
):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A dog on grass.", "Ünïcode 猫", "many words " * 300]
    reference = SentenceTransformer(str(fetch_model(name)), device="cpu")
    reference.save(str(tmp_path))
    by_name, by_directory = comodal.encode(texts, encoder=name), comodal.encode(texts, encoder=tmp_path)
    assert by_name.encoder["fingerprint"] == by_directory.encoder["fingerprint"]
    assert "recipe" in by_name.encoder
    monkeypatch.setattr("comodal.media.encoders.load_recorded_encoder", pytest.fail)
    _, in_numpy = encode_queries(build_space_stub(text=by_name), "text", texts)
    for view in (by_name, by_directory, in_numpy):
        np.testing.assert_allclose(view.vectors, reference.encode(texts), atol=1e-5)


def test_whisper_averages_its_encoder_without_the_padding(tmp_path, fetch_model):
    directory = fetch_model("openai/whisper-tiny")
    samples = np.sin(np.arange(27 * 16000) ** 1.2 / 200).astype(np.float32) / 2
    soundfile.write(tmp_path / "a.wav", samples, 16000, "FLOAT")
    features = transformers.AutoFeatureExtractor.from_pretrained(directory)(
        samples, sampling_rate=16000, return_tensors="pt"
    )
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(directory).encoder(**features).last_hidden_state
    view = comodal.encode(tmp_path, encoder="openai/whisper-tiny")
    np.testing.assert_allclose(view.vectors, states[:, : 27 * 50].mean(1), atol=1e-3)


def test_whisper_distinguishes_spoken_digits(data, fetch_model):
    fetch_model("openai/whisper-tiny")
    names = [f"{digit}_{speaker}_0.wav" for speaker in ("george", "jackson") for digit in range(5)]
    view = comodal.encode(
        [data / "media/spoken-digits" / name for name in names], encoder="openai/whisper-tiny"
    )
    first, second = (half - half.mean(axis=0) for half in np.split(view.vectors, 2))
    assert ((first @ second.T).argmax(axis=1) == np.arange(5)).sum() >= 4


def test_detr_loads_without_timm(tmp_path, fetch_model):
    fetch_model("facebook/detr-resnet-50")
    Image.new("RGB", (64, 48), "grey").save(tmp_path / "blank.png")
    assert comodal.detect(tmp_path, threshold=0.99)["labels"].to_list() == [[]]


def test_detr_finds_dogs(data, fetch_model):
    fetch_model("facebook/detr-resnet-50")
    captions = pl.read_csv(data / "media/flickr8k/captions.csv")
    dog_photos = captions.group_by("image").agg(pl.col("caption").str.contains("dog").all()).filter("caption")
    photos = [data / "media/flickr8k/images" / name for name in dog_photos["image"].sort()[:6]]
    assert comodal.detect(photos)["labels"].list.contains("dog").sum() >= 4


def test_e5_has_its_prompts_and_its_revision(fetch_model):
    name, texts = "intfloat/e5-small-v2", ["Do dogs bark?", "many words " * 300]
    directory = fetch_model(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModel.from_pretrained(directory)
    documents = comodal.encode(texts, encoder=name)
    assert documents.encoder["revision"] == directory.name
    space = build_space_stub(text=documents)
    queries = encode_queries(space, "text", texts)[1]
    del documents.encoder["recipe"]
    queries_in_torch = encode_queries(space, "text", texts)[1]
    for prefix, views in (("passage: ", [documents]), ("query: ", [queries, queries_in_torch])):
        for index, text in enumerate(texts):
            with torch.no_grad():
                states = model(**tokenizer(prefix + text, truncation=True, return_tensors="pt"))[0]
            expected = torch.nn.functional.normalize(states.mean(1))[0]
            for view in views:
                np.testing.assert_allclose(view.vectors[index], expected, atol=1e-5)
