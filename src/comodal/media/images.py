"""Decoding images, and encoding them as vectors."""

import json
import os
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from comodal.errors import import_optional
from comodal.media.layers import Encoder, EncoderOutput, rescale_blocks
from comodal.media.network import (
    LOAD_OPTIONS,
    Network,
    Tensors,
    select_preprocessing,
    translate_decoder_errors,
)
from comodal.media.queries import MediaItem, open_binary

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel

# Scaling the shorter edge of a thinner strip up to the network's input size would take gigabytes.
_MAX_ASPECT_RATIO = 20


def read_image(source: MediaItem, min_size: int | None = None) -> Image:
    """Read an image as 8-bit RGB, rotated by its EXIF orientation and composited on white.

    With `min_size`, a large JPEG is decoded faster, at a scale that leaves both edges at least that long.
    """
    pillow = import_optional("PIL.Image", "media")
    rotate_upright = import_optional("PIL.ImageOps", "media").exif_transpose
    if isinstance(source, str | bytes | os.PathLike):
        with open_binary(source) as handle, pillow.open(handle) as file:
            if min_size is not None:
                file.draft("RGB", (min_size, min_size))
            image = rotate_upright(file)
    else:
        image = rotate_upright(source)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these modes to white
        values = np.nan_to_num(np.asarray(image, np.float32))
        default_white = 65535 if image.mode.startswith("I;16") else 1 if image.mode == "F" else 255
        scaled = values.clip(0) * (255 / max(default_white, values.max()))
        image = pillow.fromarray(scaled.round().astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    max_edge = _MAX_ASPECT_RATIO * min(image.size)
    if max(image.size) > max_edge:
        image = image.resize((min(image.width, max_edge), min(image.height, max_edge)))
    return image.convert("RGB")


def render_thumbnail(path: str, size: int) -> bytes:
    """Return a JPEG without metadata, at most `size` pixels long, or raise UnreadableFileError."""
    with translate_decoder_errors():
        image = read_image(path, size)
    image.thumbnail((size, size))
    image.info.clear()
    image.save(jpeg := BytesIO(), "JPEG", quality=80)
    return jpeg.getvalue()


class ImageNetwork[Output](Network[Tensors, Output]):
    """A network that takes images through its own preprocessor."""

    modality = "image"
    batch_size = 4

    def __init__(self, model_name: str, directory: Path, device: str = "cpu") -> None:
        super().__init__(model_name, directory, device)
        self._optimize_convolutions()

    def _load_processor(self, directory: Path) -> None:
        import_optional("PIL", "media")
        # With Pillow's resizing, the results do not depend on whether torchvision is installed.
        self.processor = self.transformers.AutoImageProcessor.from_pretrained(
            directory, backend="pil", **LOAD_OPTIONS
        )
        sizes = [dict(self.processor.size).get(name) for name in ("shortest_edge", "height", "width")]
        self.input_size: int = max(filter(None, sizes), default=1024)

    def _describe_preprocessing(self) -> object:
        return select_preprocessing(json.loads(self.processor.to_json_string()))

    def _optimize_convolutions(self) -> None:
        """Fuse each batch normalisation into its convolution, and use the channels-last memory format."""
        nn = self.torch.nn
        for layer in list(self.model.modules()):
            is_convolution = isinstance(getattr(layer, "convolution", None), nn.Conv2d)
            if is_convolution and hasattr(getattr(layer, "normalization", None), "running_var"):
                convolution, norm = layer.convolution, layer.normalization
                convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
                    convolution.weight,
                    convolution.bias,
                    norm.running_mean,
                    norm.running_var,
                    getattr(norm, "eps", 1e-5),
                    norm.weight,
                    norm.bias,
                )
                layer.normalization = nn.Identity()
                if isinstance(getattr(layer, "activation", None), nn.ReLU):
                    layer.activation = nn.ReLU(inplace=True)
        for layer in self.model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=self.torch.channels_last)

    def _to_tensors(self, image: Image, **options: object) -> Tensors:
        # Without `input_data_format`, the preprocessor takes a height of 1 or 3 for the channel axis.
        return dict(self.processor(image, return_tensors="pt", input_data_format="channels_last", **options))

    def _stack_by_shape(self, inputs: Sequence[Tensors]) -> Iterator[tuple[list[int], Tensors]]:
        for indices, tensors in super()._stack_by_shape(inputs):
            if (pixels := tensors["pixel_values"]).ndim == 4:
                tensors["pixel_values"] = pixels.contiguous(memory_format=self.torch.channels_last)
            yield indices, tensors


class ImageEncoder(ImageNetwork[np.ndarray], Encoder[Tensors]):
    """One vector an image: a dual encoder's projection, the class token, or the mean of the features."""

    description = "an image encoder"
    layer_depths = (2 / 3, 5 / 6, 1.0)

    def _load_model(self, directory: Path) -> tuple[PreTrainedModel, object]:
        self._load_processor(directory)
        model = self._load_checkpoint(self.transformers.AutoModel, directory)
        if hasattr(model.config, "mask_ratio"):
            model.config.mask_ratio = 0.0
        # ViT's pooler is untrained in most checkpoints.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None
        return model, self.modality

    def preprocess(self, item: MediaItem) -> Tensors:
        with translate_decoder_errors():
            image = read_image(item, 2 * self.input_size)
        return self._to_tensors(image)

    def run_batch(self, batch: list[Tensors]) -> list[np.ndarray]:
        vectors: dict[int, np.ndarray] = {}
        with self._inference_context():
            for indices, tensors in self._stack_by_shape(batch):
                output = self._run_model(tensors, output_hidden_states=self.layers is not None)
                features = self._concatenate_features(output).cpu().numpy()
                vectors.update(zip(indices, rescale_blocks(features, self.layers), strict=True))
        return [vectors[index] for index in range(len(batch))]

    def _run_model(self, tensors: Tensors, output_hidden_states: bool) -> EncoderOutput:
        options = {"output_hidden_states": True} if output_hidden_states else {}
        output = getattr(self.model, "get_image_features", self.model)(**tensors, **options)
        if getattr(output, "pooler_output", None) is not None:
            standard = output.pooler_output.flatten(1)
        else:
            last_layer = EncoderOutput(output.last_hidden_state, [output.last_hidden_state])
            standard = last_layer.pool_layer(0, "class" if self._has_class_token else "mean")
        patch_mask = None
        if output_hidden_states and self._has_class_token:
            token_count = output.last_hidden_state.shape[1]
            patch_mask = self.torch.arange(token_count, device=self.device)[None] > 0
        return EncoderOutput(standard, getattr(output, "hidden_states", None), patch_mask)

    @property
    def _has_class_token(self) -> bool:
        return hasattr(getattr(self.model, "embeddings", None), "cls_token")

    def _run_probe(self) -> EncoderOutput:
        image = import_optional("PIL.Image", "media").new("RGB", (self.input_size, self.input_size))
        ((_, tensors),) = self._stack_by_shape([self._to_tensors(image)])
        return self._run_model(tensors, output_hidden_states=True)

    def _list_poolings(self, is_last_layer: bool) -> tuple[str, ...]:
        if self._has_class_token:
            return ("mean",) if is_last_layer else ("class", "mean")
        return () if is_last_layer else ("mean",)
