"""Layer features: pooled hidden states that follow an encoder's standard vector, from one forward pass."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from comodal.compute.linalg import EPSILON
from comodal.errors import ComodalError
from comodal.media.network import Network
from comodal.storage import JsonObject

if TYPE_CHECKING:
    from torch import Tensor


class EncoderOutput(NamedTuple):
    """The result of one forward pass.

    Attributes:
        standard: the standard vectors, shape (items, width).
        hidden_states: the embeddings, then each layer's output, as (items, tokens, width) or as
            (items, channels, height, width). They are None unless they were requested.
        token_mask: shape (items, tokens), 1 for the tokens that a mean includes. None includes all.
    """

    standard: Tensor
    hidden_states: Sequence[Tensor] | None
    token_mask: Tensor | None = None

    def pool_layer(self, layer: int, pooling: str) -> Tensor:
        """Return (items, width) in float32: the "class" token, or the "mean" of the tokens."""
        assert self.hidden_states is not None
        states = self.hidden_states[layer].float()
        if pooling == "class":
            return states[:, 0]
        if states.ndim == 4:
            return states.mean((2, 3))
        if self.token_mask is None:
            return states.mean(1)
        mask = self.token_mask[:, :, None]
        return (states * mask).sum(1) / mask.sum(1).clamp(min=1)


def rescale_blocks(vectors: np.ndarray, layers: JsonObject | None) -> np.ndarray:
    """Give each block of `vectors` (..., width) the norm of the standard vector, which stays unchanged.

    Hidden states grow with depth, so one layer would otherwise dominate a cosine.
    """
    if layers is None:
        return vectors
    widths = [layers["standard_width"], *(block["width"] for block in layers["blocks"])]
    standard, *blocks = np.split(vectors, np.cumsum(widths[:-1]), axis=-1)
    standard_norms = np.linalg.norm(standard, axis=-1, keepdims=True)
    for index, block in enumerate(blocks):
        block_norms = np.linalg.norm(block, axis=-1, keepdims=True)
        blocks[index] = block * (standard_norms / np.maximum(block_norms, EPSILON))
    return np.concatenate([standard, *blocks], axis=-1)


class Encoder[Input](Network[Input, np.ndarray]):
    """A network that gives one vector an item: the standard vector, then any layer features.

    Attributes:
        layer_depths: the layers to pool, as fractions of the network's depth.
        layers: the record of the layer features, or None; see `comodal.data.encoder_identity`.
    """

    layer_depths: tuple[float, ...]
    layers: JsonObject | None = None

    @abstractmethod
    def _run_probe(self) -> EncoderOutput:
        """Run the network on one blank item, with its hidden states."""

    def _list_poolings(self, is_last_layer: bool) -> tuple[str, ...]:
        """Return the poolings of one layer, without any that repeats the standard vector."""
        return () if is_last_layer else ("mean",)

    def measure_width(self) -> int:
        """Return the number of columns of the standard vector."""
        with self._inference_context():
            return int(self._run_probe().standard.shape[1])

    def select_layers(self) -> JsonObject:
        """Return the record of this network's layer features, or raise ComodalError if it has none."""
        with self._inference_context():
            output = self._run_probe()
        layer_count = len(output.hidden_states or ()) - 1
        layer_indices = sorted({round(depth * layer_count) for depth in self.layer_depths})
        blocks = [
            {"layer": layer, "pooling": pooling, "width": output.pool_layer(layer, pooling).shape[1]}
            for layer in (layer_indices if layer_count > 0 else ())
            for pooling in self._list_poolings(layer == layer_count)
        ]
        if not blocks:
            raise ComodalError(f"{self.identity['model']} returns no hidden states; omit --layers")
        return {"standard_width": output.standard.shape[1], "blocks": blocks}

    def set_layers(self, layers: JsonObject) -> None:
        """Append the features `layers` to every later vector, and record them in the identity."""
        self.layers = layers
        self.identity = self.identity | {"layers": layers}

    def _concatenate_features(self, output: EncoderOutput) -> Tensor:
        """Return (items, width) in float32: the standard vectors and the blocks, before `rescale_blocks`."""
        blocks = self.layers["blocks"] if self.layers else []
        pooled = [output.pool_layer(block["layer"], block["pooling"]) for block in blocks]
        return self.torch.cat([output.standard.float(), *pooled], dim=1)
