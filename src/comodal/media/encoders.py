"""Loading the encoder of a modality, either as a user names it or as a file records it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from threading import Lock

import numpy as np

from comodal.data.encoder_identity import is_same_encoder
from comodal.errors import ComodalError
from comodal.media.audio import AudioEncoder
from comodal.media.batches import run_network
from comodal.media.bert import NumpyBert, compute_checksum
from comodal.media.hub import infer_modality, locate_cached_model, locate_model
from comodal.media.images import ImageEncoder
from comodal.media.layers import Encoder
from comodal.media.queries import MediaItem
from comodal.media.texts import TextEncoder
from comodal.storage import JsonObject

DEFAULT_ENCODERS = {
    "image": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "audio": "openai/whisper-base",
}
_ENCODER_CLASSES: dict[str, type[Encoder]] = {
    "image": ImageEncoder,
    "text": TextEncoder,
    "audio": AudioEncoder,
}
# Above this many characters, torch's batching outweighs its import time.
_MAX_NUMPY_CHARACTERS = 20_000


def load_encoder(
    model_name: str,
    modality: str,
    device: str,
    role: str,
    prompts: Mapping[str, str] | None,
    revision: str | None = None,
) -> Encoder:
    """Load a model. `role` and `prompts` apply to text; see `TextEncoder.set_prompts`."""
    directory = locate_model(model_name, revision)
    if (model_modality := infer_modality(directory)) not in (None, modality):
        raise ComodalError(
            f"{model_name} encodes {model_modality}, not {modality}; try {DEFAULT_ENCODERS[modality]}"
        )
    network = _ENCODER_CLASSES[modality](model_name, directory, device)
    if isinstance(network, TextEncoder):
        network.set_prompts(role, prompts)
    return network


def load_recorded_encoder(
    identity: JsonObject, owner: str, device: str, role: str, model_name: str | None = None
) -> Encoder:
    """Load the encoder `identity` with its revision, prompts and layers, or raise ComodalError if it differs.

    Args:
        identity: what a view or a space records.
        owner: what error messages call that view.
        device: cpu, cuda or cuda:N.
        role: "query" or "document".
        model_name: where the model is now, if it has moved.
    """
    model_name = model_name or identity["model"]
    if Path(model_name).is_absolute() and not Path(model_name).is_dir():
        raise ComodalError(
            f"{owner} was encoded by {model_name}, which is no longer there; say where it is with --encoder"
        )
    revision = identity.get("revision") if model_name == identity["model"] else None
    network = load_encoder(model_name, identity["modality"], device, role, identity.get("prompts"), revision)
    if is_same_encoder(identity, network.identity):
        if "layers" in identity:
            network.set_layers(identity["layers"])
        return network
    if model_name != identity["model"]:
        raise ComodalError(f"{owner} comes from {identity['model']}, not from {model_name}; omit --encoder")
    raise ComodalError(
        f"{model_name} has changed since {owner} was encoded, or is another model; "
        "restore it, name the right one with --encoder, or encode again"
    )


class QueryEncoder:
    """The encoder `identity` in the query role. It is loaded at its first use, and is thread-safe.

    Short texts for a cached BERT run in NumPy, so that they need not wait for the import of torch.
    """

    def __init__(self, identity: JsonObject, owner: str, device: str = "cpu") -> None:
        self.identity = deepcopy(identity)
        self._get_network = cache(partial(load_recorded_encoder, self.identity, owner, device, "query"))
        self._get_bert = cache(partial(_load_numpy_bert, self.identity))
        self._lock = Lock()

    def encode(self, items: Sequence[MediaItem]) -> np.ndarray:
        """Return the vectors of `items`, shape (items, width). An unreadable item raises ComodalError."""
        texts = [str(item) for item in items] if "recipe" in self.identity else []
        with self._lock:
            bert = self._get_bert() if texts and sum(map(len, texts)) <= _MAX_NUMPY_CHARACTERS else None
            if bert is None:
                return np.stack(run_network(self._get_network(), items))
        prompt = self.identity.get("prompts", {}).get("query", "")
        return np.stack([bert.encode_text(prompt + text, self.identity.get("layers")) for text in texts])


def _load_numpy_bert(identity: JsonObject) -> NumpyBert | None:
    """Return the model, or None unless its files are present and are those that `identity` records."""
    recipe, fingerprint = identity["recipe"], identity["fingerprint"]
    with suppress(Exception):  # the torch encoder then downloads the model, or reports the error
        directory = locate_cached_model(identity["model"], identity.get("revision"))
        bert = NumpyBert(directory, recipe)
        is_format_1_match = bert.weights_hash == fingerprint
        if is_format_1_match or recipe["checksum"] == compute_checksum(
            directory, bert.weights_hash, fingerprint
        ):
            return bert
    return None
