"""Each family of model against its own reference usage, on tiny random networks."""

import json
import shutil

import numpy as np
import pytest
from tiny_networks import TINY_CONFIG, VOCABULARY, generate_pixels

import comodal
from comodal.errors import ComodalError

torch = pytest.importorskip("torch", reason="needs the media extra")
transformers = pytest.importorskip("transformers", reason="needs the media extra")
Image = pytest.importorskip("PIL.Image", reason="needs the media extra")
soundfile = pytest.importorskip("soundfile", reason="needs the media extra")

TEXTS = ["a dog", "cat", "a cat runs " * 300]
TEXT_CONFIG = {"vocab_size": 32, "max_position_embeddings": 16, "pad_token_id": 0, **TINY_CONFIG}
VISION_CONFIG = {"image_size": 32, "patch_size": 16, **TINY_CONFIG}
SQUARE_SIZE = {"height": 32, "width": 32}


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def save_parts(directory, *parts):
    for part in parts:
        part.save_pretrained(directory)
    return directory


def check_alone_and_in_a_batch(items, encoder, expected):
    for batch_size in (1, len(items)):
        view = comodal.encode(items, encoder=encoder, batch_size=batch_size)
        np.testing.assert_allclose(
            view.vectors, expected, atol=1e-4 * float(np.abs(np.asarray(expected)).max())
        )


def save_images(directory):
    shapes = [(9, 11, 3), (48, 48, 3), (300, 90, 3)]
    images = [Image.fromarray(generate_pixels(seed, shape)) for seed, shape in enumerate(shapes)]
    for index, image in enumerate(images):
        image.save(directory / f"{index}.png")
    return [directory / f"{index}.png" for index in range(len(images))], images


@pytest.mark.parametrize(
    ("family", "config", "max_tokens"),
    [
        ("bert", TEXT_CONFIG, 16),
        ("roberta", TEXT_CONFIG, 15),
        ("gpt2", TEXT_CONFIG | {"bos_token_id": 2, "eos_token_id": 3}, 16),
    ],
)
def test_a_language_model_gives_the_mean_of_its_tokens(family, config, max_tokens, models, tmp_path):
    if family == "gpt2":
        config = {key: value for key, value in config.items() if key != "intermediate_size"}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **config)).eval()
    options = {"truncation": True, "max_length": max_tokens, "return_tensors": "pt"}
    expected = [model(**models.tokenizer(text, **options)).last_hidden_state[0].mean(0) for text in TEXTS]
    check_alone_and_in_a_batch(TEXTS, save_parts(tmp_path, model, models.tokenizer), torch.stack(expected))


def build_siglip_tokenizer(directory):
    import sentencepiece

    with (directory / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(VOCABULARY[5:]), model_writer=file, model_type="char", minloglevel=2
        )
    return transformers.SiglipTokenizer(str(directory / "spiece.model"), model_max_length=16)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_a_dual_encoder_gives_both_projections(family, models, tmp_path):
    text_config = TEXT_CONFIG | {"eos_token_id": 3, "bos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, text_config=text_config, vision_config=VISION_CONFIG)
    model = transformers.AutoModel.from_config(config).eval()
    if family == "siglip":
        tokenizer = build_siglip_tokenizer(tmp_path)
        tokenizer.model_input_names = ["input_ids"]
        tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
        processor = transformers.SiglipProcessor(
            transformers.SiglipImageProcessorPil(size=SQUARE_SIZE), tokenizer
        )
    else:
        image_processor = transformers.CLIPImageProcessorPil(
            size={"shortest_edge": 32}, crop_size=SQUARE_SIZE
        )
        processor = transformers.CLIPProcessor(image_processor, models.tokenizer)
    directory = save_parts(tmp_path / "model", model, processor)
    options = {"truncation": True, "max_length": 16, "padding": "max_length" if family == "siglip" else True}
    tokens = processor(text=TEXTS, return_tensors="pt", **options)
    check_alone_and_in_a_batch(TEXTS, directory, model.get_text_features(**tokens).pooler_output)
    paths, images = save_images(tmp_path)
    pixels = processor(images=images, return_tensors="pt")
    check_alone_and_in_a_batch(paths, directory, model.get_image_features(**pixels).pooler_output)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("vit", VISION_CONFIG),
        ("beit", VISION_CONFIG),
        ("dinov2", {"image_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}),
        ("swin", {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4}),
        ("resnet", {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}),
        ("convnext", {"num_stages": 1, "hidden_sizes": [8], "depths": [1]}),
    ],
)
def test_an_image_model_gives_its_classifier_input(family, config, models, tmp_path):
    config = transformers.AutoConfig.for_model(family, **config)
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    directory = save_parts(tmp_path / "model", model, models.processor)
    paths, images = save_images(tmp_path)
    features = []
    model.classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten(1)))
    model(**models.processor(images, return_tensors="pt"))
    # DINOv2's classifier also takes the mean of the patches, after the class token.
    check_alone_and_in_a_batch(paths, directory, features[0][:, :16] if family == "dinov2" else features[0])


def test_wav2vec2_gives_the_mean_of_its_frames(models, tmp_path):
    extractor, expected = transformers.AutoFeatureExtractor.from_pretrained(models.wav2vec2), []
    for seconds in (0.3, 0.3001, 9):
        samples = np.random.default_rng(0).uniform(-0.5, 0.5, int(16000 * seconds)).astype(np.float32)
        soundfile.write(tmp_path / f"{len(expected)}.wav", samples, 16000, "FLOAT")
        inputs = extractor(samples, sampling_rate=16000, return_tensors="pt")
        expected.append(models.networks["wav2vec2"](**inputs).last_hidden_state[0].mean(0))
    check_alone_and_in_a_batch(sorted(tmp_path.iterdir()), models.wav2vec2, torch.stack(expected))


def test_whisper_equals_its_encoder_with_a_context_of_the_padded_duration(tmp_path):
    widths = dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 12)
    config = transformers.WhisperConfig(encoder_layers=1, decoder_layers=1, **widths)
    model, extractor = transformers.WhisperModel(config).eval(), transformers.WhisperFeatureExtractor()
    directory, expected = save_parts(tmp_path / "model", model, extractor), []
    positions = model.encoder.embed_positions.weight
    for seconds, padded_seconds in ((1, 5), (4, 5), (27, 30)):
        samples = np.random.default_rng(0).uniform(-0.5, 0.5, 16000 * seconds).astype(np.float32)
        soundfile.write(tmp_path / f"{len(expected)}.wav", samples, 16000, "FLOAT")
        inputs = extractor(
            samples, sampling_rate=16000, max_length=16000 * padded_seconds, return_tensors="pt"
        )
        config.max_source_positions = 50 * padded_seconds
        model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions[: 50 * padded_seconds])
        expected.append(model.encoder(**inputs).last_hidden_state[0, : 50 * seconds].mean(0))
    check_alone_and_in_a_batch(sorted(tmp_path.glob("*.wav")), directory, torch.stack(expected))


def build_rt_detr():
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 8, 8, 8],
        depths=[1, 1, 1, 1],
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[8, 8, 8],
        decoder_in_channels=[16, 16, 16],
        num_queries=5,
        decoder_layers=1,
        id2label={0: "cup", 1: "dog", 2: "cat"},
        **dict.fromkeys(["encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"], 16),
    )
    processor = transformers.RTDetrImageProcessorPil(size={"height": 64, "width": 64})
    return transformers.RTDetrForObjectDetection(config).eval(), processor


@pytest.mark.parametrize("family", ["rt_detr", "yolos"])
def test_a_detector_gives_each_labels_maximum_score(family, models, tmp_path):
    if family == "rt_detr":
        model, processor = build_rt_detr()
    else:
        model = models.networks["yolos"]
        processor = transformers.AutoImageProcessor.from_pretrained(models.yolos, backend="pil")
    directory = save_parts(tmp_path / "model", model, processor)
    paths, images = save_images(tmp_path)
    for batch_size in (1, 3):
        table = comodal.detect(paths, detector=directory, threshold=0.01, batch_size=batch_size)
        for image, labels, scores in zip(images, table["labels"], table["scores"], strict=True):
            (boxes,) = processor.post_process_object_detection(
                model(**processor(image, return_tensors="pt")), 0.01
            )
            expected = {
                model.config.id2label[class_id]: boxes["scores"][boxes["labels"] == class_id].max().item()
                for class_id in set(boxes["labels"].tolist())
            }
            assert expected
            assert dict(zip(labels, scores, strict=True)) == pytest.approx(expected, abs=2e-4)
    assert comodal.detect(paths, detector=directory, size=96).height == 3


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("vit", {"image_mean": [0.5, 0.5]}),
        ("vit", {"do_resize": False}),
        ("yolos", {"image_mean": [0.5, 0.5]}),
    ],
)
def test_an_error_of_the_model_is_not_an_unreadable_file(name, change, models, photos, tmp_path, caplog):
    directory = shutil.copytree(getattr(models, name), tmp_path / "model")
    path = directory / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ComodalError, match="model failed as"):
        comodal.encode(photos, encoder=directory) if name == "vit" else comodal.detect(
            photos, detector=directory
        )
    assert "skipped" not in caplog.text
