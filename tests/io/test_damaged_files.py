"""Corrupted annotation files give either scenes or a one-line ComodalError."""

import random
from contextlib import suppress

import pytest
from scene_formats import FORMATS, write_coco, write_native

from comodal import ComodalError, read_scenes
from comodal.data.scenes import SCENE_SCHEMA

SCENES = [
    {"id": str(n), "labels": ["dog", f"café {n}"], "texts": ['A "dog", running', "b"]} for n in range(4)
]
INSERTED_BYTES = [
    b'"',
    b"\n",
    b"\r",
    b",",
    b";",
    b"[",
    b"{",
    b"}",
    b"\\",
    b"\0",
    b"\xff",
    b"null",
    b"-1",
    b"9" * 30,
    b"1e999",
]


def corrupt_bytes(content, rng):
    """Truncate `content`, or delete, insert, replace or duplicate bytes at a random offset."""
    offset = rng.randrange(len(content) + 1)
    replacement, resume_offset = rng.choice(
        [
            (b"", len(content)),
            (b"", offset + rng.randint(1, 20)),
            (rng.choice(INSERTED_BYTES), offset),
            (rng.choice(INSERTED_BYTES), offset + 1),
            (rng.randbytes(1), offset + 1),
            (b"", rng.randrange(offset + 1)),
        ]
    )
    return content[:offset] + replacement + content[resume_offset:]


@pytest.mark.parametrize("write_scenes", FORMATS)
def test_any_corruption_gives_scenes_or_a_clear_error(tmp_path, write_scenes, trial_count=25):
    paths, options = write_scenes(SCENES, tmp_path)
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    rng = random.Random(0)
    for _ in range(trial_count):
        path = rng.choice(files)
        original = path.read_bytes()
        path.write_bytes(corrupt_bytes(original, rng))
        try:
            scenes = read_scenes(*paths, **options).collect()
        except ComodalError as error:
            assert "\n" not in str(error)
        else:
            scenes = scenes.drop("file", strict=False)
            assert scenes.schema == SCENE_SCHEMA
            assert scenes.null_count().row(0) == (0, 0, 0)
        path.write_bytes(original)


@pytest.mark.parametrize("write_scenes", [write_native, write_coco])
def test_a_truncated_json_file_never_gives_part_of_a_scene(tmp_path, write_scenes):
    path = write_scenes(SCENES, tmp_path)[0][0]
    original, expected = path.read_bytes(), read_scenes(path).collect().rows()
    for length in range(0, len(original), 7):
        path.write_bytes(original[:length])
        with suppress(ComodalError):
            actual = read_scenes(path).collect().rows()
            assert write_scenes is write_native
            assert actual == expected[: original[: length + 1].count(b"\n")]
