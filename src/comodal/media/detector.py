"""Labels from a pretrained object detector: the pseudo-labels of the concept paper's second experiment."""

from pathlib import Path
from typing import TYPE_CHECKING

from comodal.errors import ComodalError, check_minimum
from comodal.media.images import ImageNetwork, read_image
from comodal.media.network import LOAD_OPTIONS, Tensors, translate_decoder_errors
from comodal.media.queries import MediaItem

if TYPE_CHECKING:
    from transformers import PreTrainedModel

type LabelScores = dict[str, float]

_MIN_SIZE, _MAX_SIZE = 32, 4096
# Upscaling a small image further adds no detail, and the time grows with the area.
_MAX_UPSCALE_FACTOR = 1.4
_MIN_DEFAULT_SIZE = 320
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


class Detector(ImageNetwork[LabelScores]):
    """Each image's labels that reach `threshold`, with their maximum scores, in descending order."""

    description = "an object detector"

    def __init__(
        self, model_name: str, directory: Path, device: str, *, threshold: float, size: int | None
    ) -> None:
        if not 0 < threshold < 1:
            raise ComodalError(f"threshold must be between 0 and 1, got {threshold}")
        if size is not None:
            check_minimum("size", size, _MIN_SIZE)
            if size > _MAX_SIZE:
                raise ComodalError(f"size must be at most {_MAX_SIZE}, got {size}")
        self.threshold, self.size = threshold, size
        super().__init__(model_name, directory, device)

    def _load_model(self, directory: Path) -> tuple[PreTrainedModel, object]:
        self._load_processor(directory)
        if not hasattr(self.processor, "post_process_object_detection"):
            raise ValueError("it does not detect objects; try facebook/detr-resnet-50")
        config = self.transformers.AutoConfig.from_pretrained(directory, **LOAD_OPTIONS)
        options = {"config": config}
        timm_backbone = getattr(getattr(config, "backbone_config", None), "backbone", "")
        # transformers' own ResNet is the same network, and needs neither timm nor torchvision.
        if timm_backbone in _RESNET_DEPTHS and not getattr(config, "dilation", False):
            config.backbone_config = self.transformers.ResNetConfig(
                depths=_RESNET_DEPTHS[timm_backbone], out_indices=list(config.backbone_config.out_indices)
            )
            options["key_mapping"] = _build_resnet_key_mapping()
        model = self._load_checkpoint(self.transformers.AutoModelForObjectDetection, directory, **options)
        return model, [self.threshold, self.size]

    def preprocess(self, item: MediaItem) -> Tensors:
        with translate_decoder_errors():
            image = read_image(item, self.size or self.input_size)
        size = {name: length for name, length in dict(self.processor.size).items() if length}
        if "shortest_edge" in size:
            upscaled_size = max(_MIN_DEFAULT_SIZE, round(_MAX_UPSCALE_FACTOR * min(image.size)))
            shortest_edge = self.size or min(self.input_size, upscaled_size)
            size = {name: length * shortest_edge // size["shortest_edge"] for name, length in size.items()}
        elif self.size:
            size = dict.fromkeys(size, self.size)
        return self._to_tensors(image, size=size)

    def run_batch(self, batch: list[Tensors]) -> list[LabelScores]:
        outputs: list[LabelScores] = [{} for _ in batch]
        with self._inference_context():
            for indices, tensors in self._stack_by_shape(batch):
                results = self.processor.post_process_object_detection(self.model(**tensors), self.threshold)
                for index, boxes in zip(indices, results, strict=True):
                    detections = zip(boxes["scores"].tolist(), boxes["labels"].tolist(), strict=True)
                    for score, class_id in sorted(detections, reverse=True):
                        outputs[index].setdefault(self.model.config.id2label[class_id], round(score, 4))
                    outputs[index].pop("N/A", None)  # the name of COCO's unused class ids
        return outputs


def _build_resnet_key_mapping() -> dict[str, str]:
    """Map the patterns of timm's names for a ResNet's weights to transformers' names."""
    mapping = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
    }
    block_names = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for index in range(3):
        block_names[f"conv{index + 1}"] = f"layer.{index}.convolution"
        block_names[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage in range(4):
        for timm_name, name in block_names.items():
            pattern = rf"model\.layer{stage + 1}\.(\d+)\.{timm_name}\."
            mapping[pattern] = rf"model.encoder.stages.{stage}.layers.\1.{name}."
    return mapping
