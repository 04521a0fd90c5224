"""Layer features: their values, and their use with spaces fitted with and without them."""

import numpy as np
import pytest
from tiny_networks import TINY_CONFIG, VOCABULARY, build_space_stub, generate_pixels

import comodal
from comodal.errors import ComodalError
from comodal.media.encoders import DEFAULT_ENCODERS
from comodal.spaces.projected_view import check_encoder
from comodal.spaces.querying.query_encoding import encode_queries

torch = pytest.importorskip("torch", reason="needs the media extra")
transformers = pytest.importorskip("transformers", reason="needs the media extra")

DEEP_CONFIG = TINY_CONFIG | {"num_hidden_layers": 6, "initializer_range": 0.3}
WIDTH = TINY_CONFIG["hidden_size"]
TEXTS = [" ".join(words) for words in np.random.default_rng(0).choice(VOCABULARY[5:], (80, 6))]


def save_model(directory, model, processor):
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model.eval()


def concatenate_blocks(standard, *blocks):
    return torch.cat([standard, *(block * standard.norm() / block.norm() for block in blocks)]).detach()


@pytest.fixture
def bert(models, tmp_path, monkeypatch):
    """A tiny BERT that is the default text encoder."""
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(VOCABULARY), **DEEP_CONFIG))
    monkeypatch.setitem(DEFAULT_ENCODERS, "text", str(tmp_path / "bert"))
    # `models.tokenizer` records the class of any processor that another test has saved it in.
    return save_model(tmp_path / "bert", model, transformers.AutoTokenizer.from_pretrained(models.bert))


def fit_texts(view, **options):
    partners = np.asarray(view)[:, :WIDTH] @ np.random.default_rng(0).normal(size=(WIDTH, 5))
    return comodal.fit({"text": view, "other": partners}, method="linear", **options)


def test_text_features_equal_the_hidden_states_in_torch_and_in_numpy(bert, models):
    texts = ["dog", "a cat runs"]
    view = comodal.encode(texts)
    in_numpy = encode_queries(build_space_stub(text=view), "text", texts)[1].vectors
    del view.encoder["recipe"]
    _, in_torch = encode_queries(build_space_stub(text=view), "text", texts)
    for index, text in enumerate(texts):
        states = bert(**models.tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        expected = concatenate_blocks(*(states[layer][0].mean(0) for layer in (6, 0, 3)))
        for vectors in (view.vectors, in_numpy, in_torch.vectors):
            np.testing.assert_allclose(vectors[index], expected, atol=1e-3)


def test_image_features_equal_the_hidden_states(models, photos, tmp_path):
    config = transformers.ViTConfig(image_size=32, patch_size=16, **DEEP_CONFIG)
    model = save_model(tmp_path / "vit", transformers.ViTModel(config), models.processor)
    output = model(**models.processor(generate_pixels(0), return_tensors="pt"), output_hidden_states=True)
    fourth, fifth, sixth = (states[0] for states in output.hidden_states[4:])
    blocks = [fourth[0], fourth[1:].mean(0), fifth[0], fifth[1:].mean(0), sixth[1:].mean(0)]
    view = comodal.encode(photos, encoder=tmp_path / "vit", layers=True)
    expected = concatenate_blocks(output.last_hidden_state[0, 0], *blocks)
    np.testing.assert_allclose(view.vectors[0], expected, atol=1e-4)
    _, typed = encode_queries(build_space_stub(image=view), "image", [photos / "a.png"])
    np.testing.assert_allclose(typed.vectors[0], expected, atol=1e-4)


@pytest.mark.parametrize("family", ["resnet", "clip", "wav2vec2", "whisper"])
def test_other_families_begin_with_the_standard_vector(family, models, photos, tmp_path):
    directory, data = tmp_path / family, photos
    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 12], depths=[1, 1, 1])
        save_model(directory, transformers.ResNetModel(config), models.processor)
    elif family == "clip":
        towers = {"vision_config": {"image_size": 32, "patch_size": 16, **DEEP_CONFIG}}
        config = transformers.CLIPConfig(text_config=TINY_CONFIG | {"vocab_size": 9}, **towers)
        save_model(directory, transformers.CLIPModel(config), models.processor)
    else:
        data = [tmp_path / "a.wav"]
        pytest.importorskip("soundfile").write(data[0], np.sin(np.arange(9000)), 16000)
        directory = models.wav2vec2 if family == "wav2vec2" else directory
    if family == "whisper":
        sizes = {"encoder_layers": 3, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
        model = transformers.WhisperModel(transformers.WhisperConfig(d_model=12, **sizes))
        save_model(directory, model, transformers.WhisperFeatureExtractor())
    standard, layered = (comodal.encode(data, encoder=directory, layers=value) for value in (None, True))
    assert "layers" not in standard.encoder
    assert layered.width > layered.encoder["layers"]["standard_width"] == standard.width
    np.testing.assert_array_equal(layered.vectors[:, : standard.width], standard.vectors)


@pytest.mark.parametrize("record", ["current", "format 1", "none"])
def test_a_space_fitted_on_standard_vectors_takes_layer_features(record, bert, tmp_path):
    standard, layered = comodal.encode(TEXTS, layers=False), comodal.encode(TEXTS, output=tmp_path / "a.npz")
    format_1 = {"model": "bert", "modality": "text", "fingerprint": standard.encoder["format_1_fingerprint"]}
    encoder = {"current": standard.encoder, "format 1": format_1, "none": None}[record]
    space = fit_texts(comodal.View(standard.vectors, encoder=encoder))
    expected = space.transform("text", standard)
    np.testing.assert_allclose(space.transform("text", tmp_path / "a.npz"), expected, atol=1e-5)
    if encoder:
        np.testing.assert_allclose(space.transform("text", np.asarray(layered)), expected, atol=1e-5)
        with pytest.raises(ComodalError, match="has 48 columns"):
            space.transform("text", np.asarray(layered) * np.linspace(1, 2, 48))


def test_an_update_of_a_standard_space_takes_layer_features(bert, tmp_path):
    standard, layered = comodal.encode(TEXTS, layers=False), comodal.encode(TEXTS)
    partners = np.random.default_rng(0).normal(size=(80, 4)) + standard.vectors[:, :4] * 9
    vectors = []
    for index, later in enumerate((standard, layered)):
        path = tmp_path / f"{index}.comodal"
        comodal.fit({"text": standard[:40], "other": partners[:40]}, updatable=True, output=path)
        space = comodal.fit({"text": later[40:], "other": partners[40:]}, update=True, output=path)
        assert "layers" not in space.encoders["text"]
        vectors.append(space.transform("text", standard))
    np.testing.assert_allclose(*vectors, atol=1e-5)


def test_a_space_fitted_on_layer_features_encodes_queries_and_refuses_standard_vectors(bert):
    layered = comodal.encode(TEXTS)
    space = fit_texts(layered)
    _, typed = encode_queries(space, "text", TEXTS[:3])
    np.testing.assert_allclose(
        space.transform("text", typed), space.transform("text", layered)[:3], atol=1e-2
    )
    with pytest.raises(ComodalError, match="encode it again with --layers"):
        space.transform("text", comodal.encode(TEXTS, encoder=DEFAULT_ENCODERS["text"]))


@pytest.mark.parametrize(
    ("option", "other", "width"), [("--layers", "--no-layers", 48), ("--no-layers", "--layers", 16)]
)
def test_an_update_keeps_the_layers_of_its_file(option, other, width, bert, cli, tmp_path):
    texts, output = tmp_path / "texts.txt", tmp_path / "texts.parquet"
    texts.write_text("dog\na cat")
    cli("encode", texts, option, "-o", output)
    texts.write_text("dog\na cat\na dog runs")
    assert (
        "--layers; omit that option" in cli("encode", texts, other, "--update", "-o", output, fails=True).err
    )
    cli("encode", texts, "--update", "-o", output)
    expected = comodal.encode(texts).vectors[:, :width]
    np.testing.assert_allclose(comodal.read_view(output), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("fitted", "options"),
    [
        ({"model": "a", "layers": {}, "declared": True}, "--encoder a --layers"),
        (
            {"model": "b", "prompts": {"query": "q: ", "document": ""}},
            "--query-prompt 'q: ' --document-prompt ''",
        ),
        ({"model": "b"}, "--encoder b --document-prompt ''"),
    ],
)
def test_the_refusal_of_another_encoder_names_the_matching_options(fitted, options):
    encoder = {"model": "b", "fingerprint": "1", "prompts": {"query": "", "document": "d: "}}
    with pytest.raises(ComodalError, match=f"{options}$"):
        check_encoder(fitted | {"fingerprint": "2"}, "text", comodal.View(np.eye(2), encoder=encoder))
