"""Large scene files for the benchmarks. Each function writes the same file for the same arguments."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from comodal.outputs import write_atomically

PAPER_SCENES = 1_900_000
PAPER_TEXT_FRACTION = 670_000 / PAPER_SCENES
PAPER_TEXT_TOKENS = 38
PAPER_LABELS = 600


def write_paper_size(coco: Path, path: Path, *, scenes: int = PAPER_SCENES, seed: int = 0) -> None:
    """Resample COCO's scenes to the shape of the paper's data: 600 labels, and 38 tokens in a third of them.

    Each COCO label splits into seven or eight, and a scene gets one more at random, for about the paper's
    3.8 a scene. A text is a stretch of the scene's own captions.
    """
    with gzip.open(coco, "rt", encoding="utf-8") as lines:
        pool = [json.loads(line) for line in lines]
    names = sorted({label for scene in pool for label in scene["labels"]})
    labels = [f"{names[n % len(names)]} {n // len(names)}" for n in range(PAPER_LABELS)]
    kinds = {name: labels[n :: len(names)] for n, name in enumerate(names)}
    words = [" ".join(scene["texts"]).split() for scene in pool]
    rng = np.random.default_rng(seed)

    def draw_scene() -> dict:
        scene_index, kind, extra, start = (int(index) for index in rng.integers(1 << 30, size=4))
        scene_words = words[scene_index % len(pool)]
        text = (
            [scene_words[(start + n) % len(scene_words)] for n in range(PAPER_TEXT_TOKENS)]
            if scene_words
            else []
        )
        split = [kinds[label][kind % len(kinds[label])] for label in pool[scene_index % len(pool)]["labels"]]
        return {
            "labels": list(dict.fromkeys([*split, labels[extra % PAPER_LABELS]])),
            "texts": [" ".join(text)] if rng.random() < PAPER_TEXT_FRACTION else [],
        }

    _write_scenes(path, (draw_scene() for _ in range(scenes)))


def write_wide(
    path: Path, *, labels: int = 20_000, words: int = 500_000, scenes: int = 400_000, seed: int = 0
) -> None:
    """Simulate a large vocabulary, in which label `label7` is named by the word `w7`.

    A scene has three labels, and one text of their names among 14 other words: seven that take turns, so
    that every word occurs five times or more, and seven that follow Zipf's law.
    """
    rng = np.random.default_rng(seed)
    scene_labels = np.column_stack(
        [np.arange(scenes) % labels, (labels ** rng.random((scenes, 2))).astype(int)]
    )
    cyclic_words = rng.permutation(np.arange(scenes * 7) % words).reshape(scenes, 7)
    common = words - (words ** rng.random((scenes, 7))).astype(int)
    texts = rng.permuted(np.column_stack([scene_labels, cyclic_words, common]), axis=1)
    _write_scenes(
        path,
        (
            {"labels": [f"label{n}" for n in label_indices], "texts": [" ".join(f"w{n}" for n in text)]}
            for label_indices, text in zip(scene_labels.tolist(), texts.tolist(), strict=True)
        ),
    )


def _write_scenes(path: Path, scenes: Iterable[dict]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"id": str(index), **scene}) + "\n" for index, scene in enumerate(scenes))
