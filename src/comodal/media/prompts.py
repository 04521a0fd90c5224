"""The prefixes that a text model expects before a query and before a document."""

import re
from collections.abc import Mapping
from pathlib import Path

from comodal.media.hub import read_model_config

# For each role, the names under which models declare its prompt, in order of preference.
_PROMPT_NAMES = {
    "query": ("query", "search_query", "retrieval.query", "web_search_query", "s2p_query"),
    "document": ("document", "passage", "corpus", "search_document", "retrieval.passage"),
}
ROLES = tuple(_PROMPT_NAMES)

# E5 (Wang et al. 2022) declares none. Its "instruct" variants take other prompts.
_E5_PROMPTS = {"query": "query: ", "document": "passage: "}
_E5_NAME = re.compile(r"(?<![a-z0-9])e5[-_](small|base|large)(?!.*instruct)", re.IGNORECASE)
_CARD_PROMPTS = (_E5_PROMPTS, {"query": "search_query: ", "document": "search_document: "})


def find_prompts(directory: Path, declared: Mapping[str, str], default_prompt: str) -> dict[str, str]:
    """Return the prompt of each role: the one that the model declares, or else that of its name or card.

    Args:
        directory: the model's files.
        declared: the model's own prompts, by name.
        default_prompt: the one that it applies when none is named.
    """
    prompts = {
        role: next(filter(None, map(declared.get, names)), default_prompt)
        for role, names in _PROMPT_NAMES.items()
    }
    if any(prompts.values()):
        return prompts
    repository = directory.parent.parent if directory.parent.name == "snapshots" else directory.resolve()
    base_model = Path(read_model_config(directory, "config.json").get("_name_or_path") or "")
    if _E5_NAME.search(repository.name) or _E5_NAME.search(base_model.name):
        return dict(_E5_PROMPTS)
    card_path = directory / "README.md"
    card = card_path.read_text("utf-8", errors="replace") if card_path.is_file() else ""
    for candidates in _CARD_PROMPTS:
        if all(re.search(f"[\"'`]{prompt}", card) for prompt in candidates.values()):
            return dict(candidates)
    return prompts
