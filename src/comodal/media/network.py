"""The base class of the encoders and the detector: loading a network without its code, and running it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from comodal.compute.devices import Device
from comodal.errors import ComodalError, import_optional
from comodal.media.hub import (
    get_revision,
    hash_settings,
    hash_weights,
    resolve_model_name,
    summarize_error,
    suppress_library_output,
)
from comodal.media.queries import MediaItem
from comodal.storage import JsonObject

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import AutoModel, PreTrainedModel

# A network's keyword arguments, each with a leading batch axis.
type Tensors = dict[str, Tensor]

LOAD_OPTIONS = {"local_files_only": True, "trust_remote_code": False}
_UNUSED_WEIGHTS = ("pooler.", "masked_spec_embed", "num_batches_tracked")
_GPU_BATCH_FACTOR = 8  # on a CPU, small batches are faster because they fit in the cache
# The attributes of an image processor or an audio feature extractor that determine its output.
_PREPROCESSING_KEYS = frozenset(
    """do_resize size resample do_center_crop crop_size crop_pct do_rescale rescale_factor do_normalize
    image_mean image_std do_flip_channel_order sampling_rate feature_size n_fft hop_length num_mel_bins
    mean std""".split()  # noqa: SIM905
)


class UnreadableFileError(ComodalError):
    """An input file cannot be decoded. The message is the cause, without the path."""


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Convert errors to UnreadableFileError. Only decoding belongs inside, never a model's preprocessor."""
    try:
        yield
    except ComodalError, MemoryError:
        raise
    except Exception as error:  # each decoder raises different types
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None)
        if type(error).__name__ == "UnidentifiedImageError":  # its message has the repr of the open file
            cause = "it is not in a known image format"
        raise UnreadableFileError(cause or summarize_error(error)) from error


def check_missing_weights(names: Iterable[str]) -> None:
    """Raise ValueError if the network uses any of the weights `names`, which its checkpoint lacks."""
    used_names = [name for name in names if not any(unused in name for unused in _UNUSED_WEIGHTS)]
    if used_names:
        raise ValueError(f"its checkpoint lacks {len(used_names)} weights, such as {min(used_names)}")


def select_preprocessing(processor_config: JsonObject) -> JsonObject:
    """Return the settings that determine a processor's output, without those that a new version may add."""
    return {key: value for key, value in processor_config.items() if key in _PREPROCESSING_KEYS and value}


class Network[Input, Output](ABC):
    """A pretrained network on a device. `preprocess` decodes an item, and `run_batch` computes outputs.

    Attributes:
        modality: "image", "audio" or "text".
        description: the network's role in error messages, such as "an image encoder".
        batch_size: the number of items in one call of `run_batch`.
        model: the torch module.
        identity: what views and spaces record of the model; see `comodal.data.encoder_identity`.
    """

    modality: str
    description: str
    batch_size: int

    def __init__(self, model_name: str, directory: Path, device: str = "cpu") -> None:
        self.torch = import_optional("torch", "media")
        self.transformers = import_optional("transformers", "media")
        self.device = self.torch.device(Device(device).torch_name)
        with self._loading_context(model_name):
            self.model, settings = self._load_model(directory)
        weights = ((name, values.detach().numpy()) for name, values in self.model.named_parameters())
        self.weights_hash = hash_weights(weights, settings)
        self.identity: JsonObject = {
            "model": resolve_model_name(model_name),
            "modality": self.modality,
            "fingerprint": hash_settings([self.weights_hash, self._describe_preprocessing()]),
            "format_1_fingerprint": self.weights_hash,
        }
        if revision := get_revision(directory):
            self.identity["revision"] = revision
        if self.device.type == "cuda":
            self.batch_size *= _GPU_BATCH_FACTOR
        self.model.eval().to(self.device)

    @abstractmethod
    def _load_model(self, directory: Path) -> tuple[PreTrainedModel, object]:
        """Return the module in float32, and the JSON settings to hash with its weights."""

    @abstractmethod
    def _describe_preprocessing(self) -> object:
        """Return the JSON settings that determine the module's input."""

    @abstractmethod
    def preprocess(self, item: MediaItem) -> Input:
        """Decode one text, file or image. It must be thread-safe. A bad file raises UnreadableFileError."""

    @abstractmethod
    def run_batch(self, batch: list[Input]) -> Sequence[Output | UnreadableFileError]:
        """Return one output for each input, or the error that reading the rest of that input raised."""

    def sort_items(self, items: list[str]) -> list[str]:
        """Return `items` in the order that is fastest to process."""
        return items

    @contextmanager
    def _loading_context(self, model_name: str) -> Iterator[None]:
        """Suppress the libraries' output, and convert any error to ComodalError."""
        transformers_logging = self.transformers.utils.logging
        had_progress_bar = transformers_logging.is_progress_bar_enabled()
        try:
            with suppress_library_output():
                transformers_logging.disable_progress_bar()
                yield
        except Exception as error:  # each architecture raises different types
            cause = summarize_error(error)
            if "remote_code" in str(error) or "custom code" in str(error):
                cause = "it needs its own code, which comodal never runs"
            raise ComodalError(f"cannot use {model_name} as {self.description}: {cause}") from error
        finally:
            if had_progress_bar:
                transformers_logging.enable_progress_bar()

    def _load_checkpoint(self, auto_class: AutoModel, directory: Path, **options: object) -> PreTrainedModel:
        """Load a module, and raise ValueError if the checkpoint lacks weights that it uses."""
        model, loading_info = auto_class.from_pretrained(
            directory, dtype=self.torch.float32, output_loading_info=True, **LOAD_OPTIONS, **options
        )
        check_missing_weights(loading_info["missing_keys"])
        return model

    def _supports_bfloat16(self) -> bool:
        """Return whether the device has bfloat16 instructions. Emulation is much slower than float32."""
        if self.device.type == "cuda":
            return bool(self.torch.cuda.is_bf16_supported(including_emulation=False))
        capabilities: dict[str, object] = getattr(self.torch.cpu, "get_capabilities", dict)()
        return any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16"))

    @contextmanager
    def _inference_context(self) -> Iterator[None]:
        """Disable gradients, use bfloat16 where it is supported, and convert errors to ComodalError."""
        autocast = self.torch.autocast(self.device.type, self.torch.bfloat16, self._supports_bfloat16())
        with self.translate_model_errors(), suppress_library_output(), self.torch.inference_mode(), autocast:
            yield

    @contextmanager
    def translate_model_errors(self) -> Iterator[None]:
        """Convert an error of the network or of its preprocessor to a ComodalError that names the model."""
        try:
            yield
        except ComodalError:
            raise
        except Exception as error:  # each architecture raises different types
            hint = "; try a smaller --batch-size" if "memory" in str(error) else ""
            raise ComodalError(
                f"{self.identity['model']} failed as {self.description}: {summarize_error(error)}{hint}"
            ) from error

    def _stack_by_shape(self, inputs: Sequence[Tensors]) -> Iterator[tuple[list[int], Tensors]]:
        """Yield the indices of each group of equally shaped `inputs`, and the group as a batch on the device.

        Nothing is padded, so an item's output does not depend on the rest of its batch.
        """
        indices_by_shape: dict[tuple[object, ...], list[int]] = {}
        for index, tensors in enumerate(inputs):
            shapes = tuple(tensor.shape for tensor in tensors.values())
            indices_by_shape.setdefault(shapes, []).append(index)
        for indices in indices_by_shape.values():
            group = [inputs[index] for index in indices]
            batch = {name: self.torch.cat([tensors[name] for tensors in group]) for name in group[0]}
            yield indices, {name: tensor.to(self.device) for name, tensor in batch.items()}
