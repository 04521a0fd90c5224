"""Encoding texts as vectors, with the model's own pooling and prompts."""

from collections.abc import Mapping
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from comodal.errors import import_optional
from comodal.media.bert import NumpyBert, compute_checksum
from comodal.media.hub import hash_settings, infer_modality, read_model_config
from comodal.media.layers import Encoder, EncoderOutput, rescale_blocks
from comodal.media.network import LOAD_OPTIONS, check_missing_weights
from comodal.media.prompts import ROLES, find_prompts
from comodal.media.queries import MediaItem
from comodal.progress import log
from comodal.storage import JsonObject

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_TOKENIZER_BATCH_SIZE = 4096
# Its tokens are part of every recorded fingerprint, so it must not change.
_PROBE_TEXT = "  A Dog, two CATS, one café: naïve 猫 & 3.5 km!\n"
# These pool the last position, and were trained with every text padded to the maximum length.
_FIXED_LENGTH_MODEL_TYPES = ("siglip", "siglip2")


class TextEncoder(Encoder[str]):
    """One vector a text, through sentence-transformers. A language model gives the mean of its tokens.

    Attributes:
        prompts: the prefix of each role.
        role: "query" or "document", whose prefix every text gets.
    """

    modality = "text"
    description = "a text encoder"
    batch_size = 64
    layer_depths = (0.0, 0.5)

    def __init__(self, model_name: str, directory: Path, device: str = "cpu") -> None:
        self.sentence_transformers = import_optional("sentence_transformers", "media")
        super().__init__(model_name, directory, device)
        self._default_prompt = self.model.prompts.get(self.model.default_prompt_name, "")
        self.prompts = find_prompts(directory, self.model.prompts, self._default_prompt)
        self.role = "document"
        self._unprompted_identity = self.identity
        self._directory = directory
        self.set_prompts(self.role, {})

    def set_prompts(self, role: str, prompts: Mapping[str, str] | None) -> None:
        """Set the role, and replace some roles' prompts. None stands for format 1, which had no roles."""
        self.role = role
        self.prompts |= dict.fromkeys(ROLES, self._default_prompt) if prompts is None else prompts
        fingerprint = hash_settings([self._unprompted_identity["fingerprint"], self.prompts])
        changes = {"fingerprint": fingerprint, "prompts": dict(self.prompts), "role": role}
        self.identity = self._unprompted_identity | changes
        if self._numpy_config is not None:
            checksum = compute_checksum(self._directory, self.weights_hash, fingerprint)
            self.identity["recipe"] = self._numpy_config | {"checksum": checksum}
        if self.prompts[role] != self._default_prompt or self._has_fixed_length:
            del self.identity["format_1_fingerprint"]

    def _load_model(self, directory: Path) -> tuple[SentenceTransformer, object]:
        modules = read_model_config(directory, "modules.json")
        if not all(module["type"].startswith("sentence_transformers.") for module in modules):
            raise ValueError("custom code")
        if not modules and any(directory.glob("[0-9]_*/config.json")):
            raise ValueError("it lacks modules.json, which lists its pooling layers; copy the whole model")
        model = self.sentence_transformers.SentenceTransformer(
            str(directory), device="cpu", model_kwargs={"dtype": self.torch.float32}, **LOAD_OPTIONS
        )
        self.tokenizer = getattr(model, "tokenizer", None)
        if callable(self.tokenizer):
            _check_tokenizer_files(self.tokenizer, directory)
        if infer_modality(directory) == "text" and getattr(self.tokenizer, "pad_token", "") is None:
            model.tokenizer.pad_token = model.tokenizer.eos_token  # GPT-2 has no padding token
        self._has_fixed_length = False
        for module in model.modules():
            if isinstance(getattr(module, "auto_model", None), self.transformers.PreTrainedModel):
                # sentence-transformers discards the loading report, but transformers marks loaded weights.
                weights = module.auto_model.named_parameters()
                check_missing_weights(
                    name for name, values in weights if "_is_hf_initialized" not in vars(values)
                )
                if max_tokens := _count_positions(module.auto_model):
                    module.max_seq_length = min(module.max_seq_length, max_tokens)
                if module.auto_model.config.model_type in _FIXED_LENGTH_MODEL_TYPES:
                    self._has_fixed_length = True
                    padding = {"padding": "max_length", "max_length": module.max_seq_length}
                    module.processing_kwargs.setdefault("text", {}).update(padding)
        steps = [getattr(module, "pooling_mode", type(module).__name__) for module in list(model)[1:]]
        self._numpy_config = _find_numpy_config(model, directory, steps)
        return model, steps

    def _describe_preprocessing(self) -> object:
        """Describe the tokenizer by its behaviour, since saving it again rewrites its files."""
        vocabulary = getattr(self.tokenizer, "get_vocab", lambda: None)()
        token_ids = self.tokenizer(_PROBE_TEXT)["input_ids"] if callable(self.tokenizer) else None
        pools_prompt = all(getattr(module, "include_prompt", True) for module in self.model)
        return [vocabulary, token_ids, self.model.max_seq_length, pools_prompt, self.model.truncate_dim]

    def sort_items(self, items: list[str]) -> list[str]:
        """Sort by descending token count, since a batch is padded to its longest text."""
        if callable(self.tokenizer):
            token_counts: list[int] = []
            for texts in batched(items, _TOKENIZER_BATCH_SIZE, strict=False):
                prompted_texts = [self.prompts[self.role] + text for text in texts]
                token_counts += map(len, self.tokenizer(prompted_texts, truncation=True)["input_ids"])
            max_tokens = self.model.max_seq_length
            if max_tokens and (truncated_count := sum(count >= max_tokens for count in token_counts)):
                log.warning(f"{truncated_count:,} texts are truncated to the encoder's {max_tokens} tokens")
        else:
            token_counts = list(map(len, items))
        return [items[index] for index in np.argsort(token_counts, kind="stable")[::-1]]

    def preprocess(self, item: MediaItem) -> str:
        return str(item)

    def run_batch(self, batch: list[str]) -> list[np.ndarray]:
        with self._inference_context():
            output = self._run_model(batch, output_hidden_states=self.layers is not None)
            features = self._concatenate_features(output).cpu().numpy()
        return list(rescale_blocks(features, self.layers))

    def _run_model(self, texts: list[str], output_hidden_states: bool) -> EncoderOutput:
        """Do what `encode_query` and `encode_document` do, which return no hidden states."""
        for module in self.model.modules():
            if output_hidden_states and isinstance(module, self.transformers.PreTrainedModel):
                module.config.output_hidden_states = True
        inputs = self.model.preprocess(texts, prompt=self.prompts[self.role], task=self.role)
        features = self.model(
            self.sentence_transformers.util.batch_to_device(inputs, self.device), task=self.role
        )
        standard = features["sentence_embedding"][:, : self.model.truncate_dim]
        return EncoderOutput(standard, features.get("all_layer_embeddings"), features.get("attention_mask"))

    def _run_probe(self) -> EncoderOutput:
        return self._run_model([_PROBE_TEXT], output_hidden_states=True)


def _check_tokenizer_files(tokenizer: PreTrainedTokenizerBase, directory: Path) -> None:
    """Raise ValueError if a tokenizer file is missing, for which transformers substitutes its defaults."""
    file_names = {path.name for pattern in ("*", "*/*") for path in directory.glob(pattern)}
    required = [] if "tokenizer.json" in file_names else ["vocab_file", "merges_file"]
    required_names = [name for key, name in tokenizer.vocab_files_names.items() if key in required]
    if getattr(tokenizer, "do_lower_case", False) and "The" in tokenizer.get_vocab():
        required_names.append("tokenizer_config.json")  # it says that a cased model keeps capitals
    if missing_names := [name for name in required_names if name not in file_names]:
        raise ValueError(f"it lacks the tokenizer file {missing_names[0]}; copy the whole model")
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise ValueError("its tokenizer has no vocabulary; copy the whole model")


def _count_positions(model: PreTrainedModel) -> int | None:
    """Return the token limit of a dual encoder or a RoBERTa model, which a tokenizer may leave unset."""
    positions = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if positions is not None and getattr(positions, "padding_idx", None) is not None:
        return positions.num_embeddings - positions.padding_idx - 1
    return getattr(getattr(model.config, "text_config", None), "max_position_embeddings", None)


def _find_numpy_config(model: SentenceTransformer, directory: Path, steps: list[str]) -> JsonObject | None:
    """Return the config with which `NumpyBert` reproduces `model` on a prompted probe text, or None."""
    if read_model_config(directory, "config.json").get("model_type") != "bert":
        return None
    config = {"steps": steps, "tokens": model.max_seq_length}
    try:
        actual = NumpyBert(directory, config).encode_text(f"a {_PROBE_TEXT}")
    except Exception:  # a model with any other layout of files or weights runs in torch
        return None
    expected = model.encode_query(_PROBE_TEXT, prompt="a ", show_progress_bar=False)
    return config if actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-4) else None
