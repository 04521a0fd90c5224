"""Settings and inputs for tiny random networks."""

from types import SimpleNamespace

import numpy as np
import pytest

TINY_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "cat", "runs"]


def generate_pixels(seed, shape=(24, 40, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def build_space_stub(**views):
    encoders = {name: view.encoder for name, view in views.items()}
    return type("SpaceStub", (), {"views": [*views, "unencoded"], "encoders": encoders})()


def save_tiny_networks(directory):
    torch = pytest.importorskip("torch", reason="needs the media extra")
    transformers = pytest.importorskip("transformers", reason="needs the media extra")
    torch.manual_seed(0)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(VOCABULARY)})
    vision_config = {"image_size": 32, "patch_size": 16, **TINY_CONFIG}
    text_config = {"vocab_size": len(VOCABULARY), **TINY_CONFIG}
    audio_config = {"conv_dim": [8, 8], "conv_stride": [20, 16], "conv_kernel": [20, 16], **TINY_CONFIG}
    components = {
        "vit": (transformers.ViTForImageClassification(transformers.ViTConfig(**vision_config)), processor),
        "bert": (
            transformers.BertModel(transformers.BertConfig(initializer_range=0.5, **text_config)),
            tokenizer,
        ),
        "clip": (
            transformers.CLIPModel(
                transformers.CLIPConfig(
                    text_config=text_config, vision_config=vision_config, projection_dim=6
                )
            ),
            processor,
        ),
        "wav2vec2": (
            transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**audio_config)),
            transformers.Wav2Vec2FeatureExtractor(),
        ),
        "yolos": (
            transformers.YolosForObjectDetection(
                transformers.YolosConfig(image_size=[32, 32], id2label={0: "cup", 1: "dog"}, **TINY_CONFIG)
            ),
            transformers.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64}),
        ),
    }
    for name, parts in components.items():
        for part in parts:
            part.save_pretrained(directory / name)
    networks = {name: parts[0].eval() for name, parts in components.items()}
    return SimpleNamespace(
        networks=networks,
        processor=processor,
        tokenizer=tokenizer,
        **{name: directory / name for name in components},
    )
