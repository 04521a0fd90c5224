"""Prompts, incomplete models, and what a fingerprint covers."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_networks import build_space_stub

import comodal
from comodal.data.encoder_identity import is_same_encoder
from comodal.errors import ComodalError
from comodal.media.hub import hash_weights
from comodal.media.prompts import find_prompts
from comodal.spaces.querying.query_encoding import encode_queries

sentence_transformers = pytest.importorskip("sentence_transformers", reason="needs the media extra")

TEXTS = ["dog", "a cat runs"]


@pytest.fixture
def prompted_model(models, tmp_path):
    prompts = {"query": "cat ", "passage": "a dog "}
    model = sentence_transformers.SentenceTransformer(str(models.bert), device="cpu", prompts=prompts)
    model.save(str(tmp_path / "prompted"), create_model_card=False)
    return tmp_path / "prompted"


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def encode_with_prefix(prefix, directory):
    model = sentence_transformers.SentenceTransformer(str(directory), device="cpu")
    return model.encode([prefix + text for text in TEXTS])


@pytest.mark.parametrize("in_numpy", [True, False])
def test_declared_prompts_are_applied_by_role(in_numpy, prompted_model):
    documents = comodal.encode(TEXTS, encoder=prompted_model)
    queries = comodal.encode(TEXTS, encoder=prompted_model, role="query")
    assert documents.encoder["prompts"] == {"query": "cat ", "document": "a dog "}
    assert is_same_encoder(documents.encoder, queries.encoder)
    if not in_numpy:
        del documents.encoder["recipe"]
    _, typed = encode_queries(build_space_stub(text=documents), "text", TEXTS)
    for view, prefix in ((documents, "a dog "), (queries, "cat "), (typed, "cat ")):
        np.testing.assert_allclose(view.vectors, encode_with_prefix(prefix, prompted_model), atol=1e-4)


def test_options_set_the_prompts(cli, prompted_model, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    options = ["--role", "query", "--query-prompt", "runs ", "--document-prompt", ""]
    cli("encode", tmp_path / "texts.txt", "--encoder", prompted_model, *options, "-o", tmp_path / "q.npz")
    view = comodal.read_view(tmp_path / "q.npz")
    np.testing.assert_allclose(view.vectors, encode_with_prefix("runs ", prompted_model), atol=1e-4)
    assert view.encoder["prompts"] == {"query": "runs ", "document": ""}
    assert not is_same_encoder(view.encoder, comodal.encode(TEXTS, encoder=prompted_model).encoder)


@pytest.mark.parametrize(
    ("name", "card", "query_prompt"),
    [
        ("multilingual-e5-base", "", "query: "),
        ("copy", 'Start each text with "query: " or "passage: ".', "query: "),
        ("multilingual-e5-large-instruct", "", ""),
        ("run-e5", "The query: a question. The passage: its answer.", ""),
    ],
)
def test_e5_is_recognized_by_its_name_or_its_card(name, card, query_prompt, tmp_path):
    (tmp_path / name).mkdir()
    (tmp_path / name / "README.md").write_text(card)
    assert find_prompts(tmp_path / name, {}, "")["query"] == query_prompt


@pytest.mark.parametrize("recipe", [{}, {"recipe": {"steps": ["mean"], "tokens": 512}}])
def test_a_format_1_identity_matches_only_unprompted_vectors(recipe, prompted_model):
    fingerprint = hash_weights(load_file(prompted_model / "model.safetensors").items(), ["mean"])
    recorded = {"model": str(prompted_model), "modality": "text", "fingerprint": fingerprint, **recipe}
    unprompted = comodal.encode(TEXTS, encoder=prompted_model, document_prompt="")
    assert is_same_encoder(recorded, unprompted.encoder) and is_same_encoder(unprompted.encoder, recorded)
    assert not is_same_encoder(recorded, comodal.encode(TEXTS, encoder=prompted_model).encoder)
    space = build_space_stub(text=comodal.View(unprompted.vectors, encoder=recorded))
    np.testing.assert_allclose(encode_queries(space, "text", TEXTS)[1].vectors, unprompted.vectors, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "file_name", "change"),
    [
        ("vit", "preprocessor_config.json", {"image_mean": [0.1, 0.2, 0.3]}),
        ("wav2vec2", "preprocessor_config.json", {"do_normalize": False}),
        ("bert", "tokenizer_config.json", {"model_max_length": 4}),
        ("bert", "tokenizer_config.json", {"do_lower_case": False}),
    ],
)
def test_the_fingerprint_covers_the_preprocessing(name, file_name, change, models, photos, tmp_path):
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", np.sin(np.arange(4000)), 16000)
    items = {"vit": [photos / "a.png"], "wav2vec2": [tmp_path / "a.wav"], "bert": TEXTS}[name]
    directory = shutil.copytree(getattr(models, name), tmp_path / "model")
    original = comodal.encode(items, encoder=directory)
    update_json(directory / file_name, **change)
    assert not is_same_encoder(original.encoder, comodal.encode(items, encoder=directory).encoder)
    with pytest.raises(ComodalError, match="has changed"):
        encode_queries(build_space_stub(view=original), original.encoder["modality"], items)


@pytest.mark.parametrize("pattern", ["tokenizer*", "tokenizer.json", "modules.json", "1_Pooling/config.json"])
def test_a_text_model_that_lacks_a_file_is_refused(pattern, prompted_model):
    for path in prompted_model.glob(pattern):
        path.unlink()
    with pytest.raises(ComodalError, match="cannot use"):
        comodal.encode(TEXTS, encoder=prompted_model)


def test_a_text_model_that_lacks_weights_is_refused(prompted_model):
    update_json(prompted_model / "config.json", num_hidden_layers=2)
    with pytest.raises(ComodalError, match=r"lacks 16 weights, such as encoder\.layer\.1"):
        comodal.encode(TEXTS, encoder=prompted_model)
    update_json(prompted_model / "config.json", num_hidden_layers=1)
    weights = load_file(prompted_model / "model.safetensors")
    del weights["embeddings.word_embeddings.weight"]
    save_file(weights, prompted_model / "model.safetensors")
    with pytest.raises(ComodalError, match="lacks 1 weights"):
        comodal.encode(TEXTS, encoder=prompted_model)
