"""Locating a pretrained model's files, and fingerprinting its weights."""

import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from comodal.errors import ComodalError, import_optional

_CONFIG_PATTERNS = ["*.json", "*.txt", "*.model", "README.md"]
_SAFETENSORS_PATTERNS = ["model.safetensors", "model-*.safetensors", "*/model.safetensors"]
_PICKLE_PATTERNS = ["*pytorch_model.bin", "pytorch_model-*.bin"]  # torch loads these with weights_only
_LIBRARY_LOGGERS = ("huggingface_hub", "transformers", "sentence_transformers")
# A socket polls with a timeout in milliseconds, which must fit in 32 bits.
_MAX_TIMEOUT_SECONDS = 2_000_000


def summarize_error(error: BaseException) -> str:
    """Return the first line of the error's message, or its type if it has none."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Suppress warnings, and the log messages of the Hugging Face libraries."""
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, _LIBRARY_LOGGERS)}
    try:
        with warnings.catch_warnings(action="ignore"):
            for logger in previous_levels:
                logger.setLevel(logging.CRITICAL)
            yield
    finally:
        for logger, level in previous_levels.items():
            logger.setLevel(level)


def resolve_model_name(model: str) -> str:
    """Return the absolute path of a model directory, or a hub name unchanged."""
    directory = Path(model).expanduser()
    return str(directory.resolve()) if directory.is_dir() else model


def locate_cached_model(model: str, revision: str | None = None) -> Path:
    """Return the directory of a local or cached model, without the slow import of the hub client."""
    if Path(model).is_dir():
        return Path(model)
    cache_directory = import_optional("huggingface_hub.constants", "media").HF_HUB_CACHE
    repository = Path(cache_directory, f"models--{model.replace('/', '--')}")
    revision = revision or (repository / "refs" / "main").read_text().strip()
    return repository / "snapshots" / revision


def get_revision(directory: Path) -> str | None:
    """Return the commit of a model in the hub's cache, or None for any other directory."""
    return directory.name if directory.parent.name == "snapshots" else None


def locate_model(model: str, revision: str | None = None) -> Path:
    """Return the directory of `model`, which is a directory or a hub name to download at `revision`."""
    directory = Path(model).expanduser()
    if not directory.is_dir():
        directory = _download_model(model, revision)
    if not any((directory / name).is_file() for name in ("config.json", "modules.json")):
        raise ComodalError(f"{model} is not a transformers model: it has no config.json")
    return directory


def _download_model(model: str, revision: str | None) -> Path:
    """Download the configuration and the weights of `model` to the hub's cache, but never its code."""
    from tqdm import tqdm

    class DelayedProgressBar(tqdm):
        """Appears only on a terminal, and only when the download takes over a second."""

        def __init__(self, *arguments: object, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"delay": 1, "leave": False, "disable": None})

    constants = import_optional("huggingface_hub.constants", "media")
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))
    download = partial(
        import_optional("huggingface_hub", "media").snapshot_download,
        model,
        revision=revision,
        ignore_patterns=["onnx/*", "openvino/*"],
        tqdm_class=DelayedProgressBar,
    )
    try:
        with suppress_library_output():
            directory = Path(download(allow_patterns=_CONFIG_PATTERNS + _SAFETENSORS_PATTERNS))
            if not any(directory.rglob("*.safetensors")):
                download(allow_patterns=_PICKLE_PATTERNS)
    except Exception as error:  # the client also raises the errors of its HTTP library
        cause = error.__cause__ or error  # it wraps a connection error in "not found in the cache"
        raise ComodalError(
            f"cannot get the model {model!r}: it is not a directory, and its download from Hugging Face "
            f"failed with {type(cause).__name__}: {summarize_error(cause)}"
        ) from error
    return directory


def read_model_config(directory: Path, file_name: str) -> Any:
    """Parse one of a model's JSON files. A missing file gives an empty dict."""
    path = directory / file_name
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ComodalError(f"{path} is not valid JSON: {error}") from error


def infer_modality(directory: Path) -> str | None:
    """Return the modality that a model's preprocessor takes, or None for a dual encoder such as CLIP."""
    if "text_config" in read_model_config(directory, "config.json"):
        return None
    file_names = ("preprocessor_config.json", "processor_config.json")
    processor_config = str([read_model_config(directory, name) for name in file_names])
    if "sampling_rate" in processor_config:
        return "audio"
    return "image" if "size" in processor_config else "text"


def hash_settings(settings: object) -> str:
    """Hash a JSON value. The order of its keys does not matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())


def hash_weights(weights: Iterable[tuple[str, np.ndarray]], settings: object) -> str:
    """Hash a model's named `weights` and its JSON pooling `settings`: the fingerprint of format 1.

    The hash ignores the weights' names and order, so that it survives saving the model again. It excludes
    the unused weights that are randomly initialised when a checkpoint lacks them.
    """
    digests = {
        xxhash.xxh3_128_digest(np.ascontiguousarray(values, np.float32).data)
        for name, values in weights
        if values.dtype.kind == "f" and "pooler.dense" not in name and "masked_spec_embed" not in name
    }
    serialized_settings = json.dumps(settings, sort_keys=True).encode()
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)) + serialized_settings)
