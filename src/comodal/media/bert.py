"""A BERT sentence encoder (Devlin et al. 2019) in NumPy, which answers a query faster than torch imports."""

from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load_file

from comodal.errors import import_optional
from comodal.media.hub import hash_weights, read_model_config
from comodal.media.layers import rescale_blocks
from comodal.storage import JsonObject

# Abramowitz and Stegun, formula 7.1.26: erfc within 2e-7. SciPy's is slow to import.
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_ERFC_SCALE = 0.3275911


def compute_checksum(directory: Path, weights_hash: str, fingerprint: str) -> str:
    """Hash a model's weights and JSON files with its fingerprint, which only torch can compute again."""
    paths = sorted([*directory.glob("*.json"), *directory.glob("*/config.json")])
    contents = [path.read_bytes() for path in paths]
    return xxhash.xxh3_128_hexdigest(b"".join([*contents, weights_hash.encode(), fingerprint.encode()]))


class NumpyBert:
    """The model in `directory`. `config` has the "steps" after the transformer and the maximum "tokens"."""

    def __init__(self, directory: Path, config: JsonObject) -> None:
        self.steps = config["steps"]
        self.architecture = read_model_config(directory, "config.json")
        self.weights = load_file(directory / "model.safetensors")
        self.weights_hash = hash_weights(self.weights.items(), self.steps)
        tokenizers = import_optional("tokenizers", "media")
        self.tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(config["tokens"])

    def encode_text(self, text: str, layers: JsonObject | None = None) -> np.ndarray:
        """Return the standard vector, followed by the mean of each layer that `layers` records."""
        token_ids = self.tokenizer.encode(text).ids
        words = self.weights["embeddings.word_embeddings.weight"][token_ids]
        positions = self.weights["embeddings.position_embeddings.weight"][: len(token_ids)]
        token_type = self.weights["embeddings.token_type_embeddings.weight"][0]
        states = self._apply_layer_norm(words.astype(np.float32) + positions + token_type, "embeddings")
        layer_means = [states.mean(axis=0)]
        for layer_index in range(self.architecture["num_hidden_layers"]):
            layer = f"encoder.layer.{layer_index}"
            context = self._apply_attention(states, layer)
            attention_output = self._apply_linear(context, f"{layer}.attention.output.dense")
            states = self._apply_layer_norm(states + attention_output, f"{layer}.attention.output")
            hidden = _apply_gelu(self._apply_linear(states, f"{layer}.intermediate.dense"))
            output = self._apply_linear(hidden, f"{layer}.output.dense")
            states = self._apply_layer_norm(states + output, f"{layer}.output")
            layer_means.append(states.mean(axis=0))
        vector = states[0] if "cls" in self.steps else layer_means[-1]
        if "Normalize" in self.steps:
            vector = vector / np.linalg.norm(vector)
        blocks = [layer_means[block["layer"]] for block in layers["blocks"]] if layers else []
        return rescale_blocks(np.concatenate([vector, *blocks]), layers)

    def _apply_linear(self, states: np.ndarray, name: str) -> np.ndarray:
        return states @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _apply_layer_norm(self, states: np.ndarray, name: str) -> np.ndarray:
        centered = states - states.mean(axis=1, keepdims=True)
        centered /= np.sqrt(centered.var(axis=1, keepdims=True) + self.architecture["layer_norm_eps"])
        return centered * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]

    def _apply_attention(self, states: np.ndarray, layer: str) -> np.ndarray:
        """Multi-head self-attention, from [tokens, width] to [tokens, width]."""
        head_shape = (len(states), self.architecture["num_attention_heads"], -1)
        queries, keys, values = (
            self._apply_linear(states, f"{layer}.attention.self.{name}").reshape(head_shape).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = queries @ keys.mT / keys.shape[2] ** 0.5
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        return (weights @ values).swapaxes(0, 1).reshape(states.shape)


def _apply_gelu(values: np.ndarray) -> np.ndarray:
    """Return x Phi(x), where Phi is the standard normal distribution function."""
    scaled = np.abs(values) / 2**0.5
    erfc = np.polyval(_ERFC_COEFFICIENTS, 1 / (1 + _ERFC_SCALE * scaled)) * np.exp(-(scaled**2))
    return (values * np.where(values < 0, erfc / 2, 1 - erfc / 2)).astype(np.float32)
