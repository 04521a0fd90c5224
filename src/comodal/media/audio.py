"""Decoding audio files of any sample rate and duration, and encoding them as vectors."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import batched, chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from comodal.errors import import_optional
from comodal.media.layers import Encoder, EncoderOutput, rescale_blocks
from comodal.media.network import (
    LOAD_OPTIONS,
    Tensors,
    UnreadableFileError,
    select_preprocessing,
    translate_decoder_errors,
)
from comodal.media.queries import MediaItem, open_binary

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

# Each window of a recording: its duration in seconds, and its features.
type Windows = Iterator[tuple[float, Tensors]]

_WINDOW_SECONDS = 10
_MIN_SECONDS = 0.1  # the receptive field of a waveform model's convolutions
_WHISPER_WINDOW_SECONDS = 30
# Padding a short clip to a multiple of this, rather than to 30 seconds, is up to eight times as fast.
_WHISPER_PADDING_SECONDS = 5


def read_windows(source: str | bytes, sample_rate: int, max_seconds: float) -> Iterator[np.ndarray]:
    """Stream a file as mono float32 at `sample_rate`, in equal windows of at most `max_seconds`."""
    soundfile, soxr = import_optional("soundfile", "media"), import_optional("soxr", "media")
    with translate_decoder_errors(), open_binary(source) as handle, soundfile.SoundFile(handle) as file:
        window_count = math.ceil(file.frames / int(max_seconds * file.samplerate))
        for _ in range(window_count):
            samples = file.read(math.ceil(file.frames / window_count), "float32", always_2d=True).mean(axis=1)
            if not len(samples):
                return
            if not np.isfinite(samples).all():
                raise ValueError("some samples are NaN or infinite")
            if file.samplerate != sample_rate:
                samples = soxr.resample(samples, file.samplerate, sample_rate)
            yield samples


class AudioEncoder(Encoder[Windows]):
    """One vector a recording: the mean over its whole duration, excluding padding."""

    modality = "audio"
    description = "an audio encoder"
    batch_size = 4
    layer_depths = (1 / 3, 2 / 3)

    def _load_model(self, directory: Path) -> tuple[PreTrainedModel, object]:
        import_optional("soundfile", "media")
        import_optional("soxr", "media")
        self.extractor = self.transformers.AutoFeatureExtractor.from_pretrained(directory, **LOAD_OPTIONS)
        self.sample_rate = self.extractor.sampling_rate
        model = self._load_checkpoint(self.transformers.AutoModel, directory)
        self.is_whisper = model.config.model_type == "whisper"
        return model.get_encoder() if model.config.is_encoder_decoder else model, self.modality

    def _describe_preprocessing(self) -> object:
        return select_preprocessing(json.loads(self.extractor.to_json_string()))

    def preprocess(self, item: MediaItem) -> Windows:
        """Decode the first windows now and the rest lazily, since a recording may last for hours."""
        assert isinstance(item, str | bytes)
        max_seconds = _WHISPER_WINDOW_SECONDS if self.is_whisper else _WINDOW_SECONDS
        windows = map(self._extract_features, read_windows(item, self.sample_rate, max_seconds))
        # Asking for two exhausts a one-window file, which closes it.
        if not (first_windows := list(islice(windows, 2))):
            raise UnreadableFileError("it has no samples")
        return chain(first_windows, windows)

    def _extract_features(self, samples: np.ndarray) -> tuple[float, Tensors]:
        duration = max(len(samples), 1) / self.sample_rate
        samples = np.pad(samples, (0, max(0, int(_MIN_SECONDS * self.sample_rate) - len(samples))))
        options = {"sampling_rate": self.sample_rate, "return_tensors": "pt"}
        if self.is_whisper:
            padded_duration = math.ceil(duration / _WHISPER_PADDING_SECONDS) * _WHISPER_PADDING_SECONDS
            options["max_length"] = min(padded_duration, _WHISPER_WINDOW_SECONDS) * self.sample_rate
        return duration, dict(self.extractor(samples, **options))

    def run_batch(self, batch: list[Windows]) -> list[np.ndarray | UnreadableFileError]:
        errors: dict[int, UnreadableFileError] = {}
        weighted_sums = [np.zeros(()) for _ in batch]
        total_durations = [0.0] * len(batch)

        def iterate_windows() -> Iterator[tuple[int, float, Tensors]]:
            for recording_index, windows in enumerate(batch):
                try:
                    yield from ((recording_index, *window) for window in windows)
                except UnreadableFileError as error:  # corruption after the first windows
                    errors[recording_index] = error

        with self._inference_context():
            for group in batched(iterate_windows(), self.batch_size, strict=False):
                for indices, tensors in self._stack_by_shape([features for _, _, features in group]):
                    recording_indices, durations, _ = zip(*(group[index] for index in indices), strict=True)
                    output = self._run_model(tensors, durations, output_hidden_states=self.layers is not None)
                    vectors = self._concatenate_features(output).double().cpu().numpy()
                    for index, duration, vector in zip(recording_indices, durations, vectors, strict=True):
                        weighted_sums[index] = weighted_sums[index] + duration * vector
                        total_durations[index] += duration
        return [
            errors.get(index) or rescale_blocks(weighted_sum / duration, self.layers).astype(np.float32)
            for index, (weighted_sum, duration) in enumerate(zip(weighted_sums, total_durations, strict=True))
        ]

    def _run_model(
        self, tensors: Tensors, durations: Sequence[float], output_hidden_states: bool
    ) -> EncoderOutput:
        """Run a batch of windows. `durations` are their lengths in seconds before padding."""
        if self.is_whisper:
            states = self._run_whisper_encoder(tensors["input_features"])
            frame_rate = self.model.max_source_positions / _WHISPER_WINDOW_SECONDS
            frame_counts = self.torch.tensor([math.ceil(duration * frame_rate) for duration in durations])
            frame_mask = (self.torch.arange(states[-1].shape[1]) < frame_counts[:, None]).to(self.device)
            means = [frames[:count].mean(0) for frames, count in zip(states[-1], frame_counts, strict=True)]
            return EncoderOutput(self.torch.stack(means), states, frame_mask)
        options = {"output_hidden_states": True} if output_hidden_states else {}
        output = getattr(self.model, "get_audio_features", self.model)(**tensors, **options)
        pooled = getattr(output, "pooler_output", None)
        standard = output.last_hidden_state.mean(1) if pooled is None else pooled
        return EncoderOutput(standard, getattr(output, "hidden_states", None))

    def _run_probe(self) -> EncoderOutput:
        duration, features = self._extract_features(np.zeros(self.sample_rate, np.float32))
        ((_, tensors),) = self._stack_by_shape([features])
        return self._run_model(tensors, [duration], output_hidden_states=True)

    def _run_whisper_encoder(self, features: Tensor) -> list[Tensor]:
        """Return the hidden states [windows, frames, width] for any length. `forward` requires 30 seconds."""
        encoder, gelu = self.model, self.torch.nn.functional.gelu
        embeddings = gelu(encoder.conv2(gelu(encoder.conv1(features)))).transpose(1, 2)
        states = [embeddings + encoder.embed_positions.weight[: embeddings.shape[1]]]
        for layer in encoder.layers:
            states.append(layer(states[-1], None))
        return [*states[:-1], encoder.layer_norm(states[-1])]
