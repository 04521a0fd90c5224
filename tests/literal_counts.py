"""A literal implementation of the paper's window loop, and random scenes to run it on."""

import json
import random
from collections import Counter, defaultdict
from itertools import pairwise, permutations, product

from comodal.concepts.counting.count_tables import TABLE_AXES


def generate_scenes(scene_count, seed=0, *, label_count=6, word_count=12):
    """Return scenes that include repeated labels and words, empty texts, and no labels or no text."""
    rng = random.Random(seed)

    def generate_text():
        return " ".join(f"w{rng.randrange(word_count)}" for _ in range(rng.choice([0, 1, 2, 5, 14, 30])))

    return [
        {
            "labels": [f"L{rng.randrange(label_count)}" for _ in range(rng.randrange(5))],
            "texts": [generate_text() for _ in range(rng.randrange(4))],
        }
        for _ in range(scene_count)
    ]


def write_scenes(path, scenes):
    path.write_text("".join(json.dumps(scene) + "\n" for scene in scenes))
    return path


def count_literally(scenes, window=10, phrases=True):
    """Return every table as a dict from tuples of names to counts. Tokens are split at whitespace."""
    tables = defaultdict(Counter)

    def increment(**keys_by_table):
        for table, keys in keys_by_table.items():
            tables[table].update(keys)

    for scene in scenes:
        labels = set(scene["labels"])
        texts = [text.split() for text in scene["texts"] if text.split()]
        increment(scenes=[()], label_scenes=product(labels), scene_label_label=permutations(labels, 2))
        windows = [] if texts else [set()]
        for tokens in texts:
            padded = [None] * (window - 1) + tokens
            windows += [set(padded[start : start + window]) - {None} for start in range(len(padded))]
            bigrams = set(pairwise(tokens)) if phrases else set()
            increment(texts=[()], word_occurrences=product(tokens), word_texts=product(set(tokens)))
            increment(label_texts=product(labels), text_label_label=product(labels, labels))
            increment(text_label_word=product(labels, set(tokens)))
            increment(bigram_texts=product(bigrams), label_bigram=product(labels, bigrams))
        for words in windows:
            increment(label_windows=product(labels), word_windows=product(words))
            increment(label_label=permutations(labels, 2), word_word=permutations(words, 2))
            increment(label_word=product(labels, words))
    return {name: dict(tables[name]) for name in TABLE_AXES}


def to_dicts(counts):
    """Convert Counts to the form that `count_literally` returns, and check that they are canonical."""
    bigrams = [(counts.words[first], counts.words[second]) for first, second in counts.bigrams]
    vocabularies = {"labels": counts.labels, "words": counts.words, "bigrams": bigrams}
    assert all(names == sorted(set(names)) for names in vocabularies.values())
    tables = {}
    for name, axes in TABLE_AXES.items():
        table = getattr(counts, name)
        if not axes:
            tables[name] = {(): table} if table else {}
            continue
        assert table.dtype == "int64", name
        assert table.shape == tuple(len(vocabularies[axis]) for axis in axes), name
        if len(axes) == 2:
            assert table.has_canonical_format and table.data.all(), name
            table = table.toarray()
        tables[name] = {}
        for coordinates in zip(*table.nonzero(), strict=True):
            key = tuple(vocabularies[axis][index] for axis, index in zip(axes, coordinates, strict=True))
            tables[name][key] = table[coordinates]
    return tables
