import pickle
import random
from functools import reduce
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from literal_counts import count_literally, generate_scenes, to_dicts

from comodal import ConceptGraph
from comodal.concepts.counting import accumulator, windows
from comodal.concepts.counting.accumulator import count_batches, update_counts
from comodal.concepts.counting.count_tables import add_tables
from comodal.concepts.counting.counts import CountingOptions, Counts
from comodal.concepts.counting.tokenizers import tokenize
from comodal.concepts.serialization import save_graph
from comodal.errors import ComodalError
from comodal.io.inputs import to_scenes
from comodal.io.scenes.reader import read_scenes
from comodal.storage import ModelFile, SourceFile


def count_scenes(scenes, **settings):
    return update_counts(Counts.empty(CountingOptions(**settings)), scenes)


@given(st.integers(0, 10**6), st.integers(0, 12), st.sampled_from([1, 2, 3, 10, 11, 25]), st.booleans())
def test_counts_equal_the_window_loop(seed, scene_count, window, phrases):
    scenes = generate_scenes(scene_count, seed)
    assert to_dicts(count_scenes(scenes, window=window, phrases=phrases)) == count_literally(
        scenes, window, phrases
    )


@pytest.mark.parametrize("labels", [[], ["dog"]])
@pytest.mark.parametrize("texts", [[], [""], ["a"], ["a", "a"], ["a a"], ["", "a b", " "]])
def test_minimal_scenes_equal_the_window_loop(labels, texts, tmp_path):
    scenes = [{"labels": labels, "texts": texts}]
    save_graph(count_scenes(scenes), tmp_path / "graph")
    assert to_dicts(Counts.load(tmp_path / "graph")) == count_literally(scenes)


@given(st.integers(0, 10**6), st.lists(st.integers(0, 30), max_size=5))
def test_updates_and_merges_are_independent_of_order_and_split(seed, split_points):
    scenes = generate_scenes(30, seed, label_count=15, word_count=60)
    expected = count_scenes(scenes)
    random.Random(seed).shuffle(scenes)
    parts = [scenes[start:stop] for start, stop in pairwise([0, *sorted(split_points), 30])]
    assert reduce(update_counts, parts, Counts.empty()) == expected
    assert sum(map(count_scenes, parts), Counts.empty()) == expected


@pytest.mark.parametrize("window", [4, 10, 100])
def test_many_blocks_and_chunks_equal_the_window_loop(window, monkeypatch):
    monkeypatch.setattr(accumulator, "_BLOCK_COST", 400)
    monkeypatch.setattr(windows, "_PAIRS_PER_CHUNK", 200)
    scenes = [*generate_scenes(40, word_count=30), {"labels": ["L0"], "texts": ["a b c a " * 40 + "z"]}]
    counts = Counts.empty(CountingOptions(window))
    for batch in to_scenes(scenes).collect().iter_slices(7):
        counts = count_batches(counts, [batch])
    assert to_dicts(counts) == count_literally(scenes, window)


def test_real_captions_equal_the_window_loop(data):
    for name in ("coco-val", "coco-chinese"):
        scenes = next(iter(read_scenes(data / f"scenes/{name}.jsonl.gz"))).head(40)
        tokenized_scenes = [
            {"labels": labels.to_list(), "texts": tokenize(texts).list.join(" ").to_list()}
            for labels, texts in zip(scenes["labels"], scenes["texts"], strict=True)
        ]
        assert to_dicts(count_scenes(scenes)) == count_literally(tokenized_scenes)


def test_two_unicode_spellings_are_one_label():
    def build_scenes(*spellings):
        return [{"labels": ["cafd", name, spellings[0]], "texts": ["latte"]} for name in spellings]

    mixed = ConceptGraph().update(build_scenes("caf\u00e9", "cafe\u0301"))
    assert to_dicts(mixed.counts) == count_literally(build_scenes("caf\u00e9", "caf\u00e9"))
    assert mixed.words("cafe\u0301", min_count=1)["label"].to_list() == ["caf\u00e9"]


def test_small_updates_defer_the_sum_with_the_total(monkeypatch):
    scenes = generate_scenes(330, word_count=200)
    initial = count_scenes(scenes[:300])
    assert initial.scenes == 300
    sum_scene_counts = []
    monkeypatch.setattr(accumulator, "_MAX_PENDING_BATCHES", 8)

    def record_sum(left, right):
        sum_scene_counts.append(left["scenes"] + right["scenes"])
        return add_tables(left, right)

    monkeypatch.setattr(accumulator, "add_tables", record_sum)
    updated = reduce(update_counts, scenes[300:], initial)
    assert max(sum_scene_counts) <= 30
    assert updated == count_scenes(scenes)


def test_update_does_not_mutate_its_input():
    first, second, third = generate_scenes(3, 5)
    initial = count_scenes([first])
    with_second, with_third = update_counts(initial, second), update_counts(initial, third)
    with pytest.raises(ComodalError, match="scene 1"):
        update_counts(initial, [second, 7])
    assert (initial, with_second, with_third) == (
        count_scenes([first]),
        count_scenes([first, second]),
        count_scenes([first, third]),
    )


def test_counts_stay_exact_past_32_bits_and_through_a_file(tmp_path):
    scenes = generate_scenes(10)
    counts = count_scenes(scenes)
    for _ in range(40):
        counts += counts
    save_graph(counts + count_scenes(scenes), tmp_path / "graph")
    assert to_dicts(Counts.load(tmp_path / "graph")) == {
        name: {key: value * (2**40 + 1) for key, value in table.items()}
        for name, table in count_literally(scenes).items()
    }


def test_tables_load_lazily(tmp_path, monkeypatch):
    counts = count_scenes(generate_scenes(20))
    save_graph(counts, tmp_path / "graph")
    read_names, read_array = [], ModelFile.__getitem__
    monkeypatch.setattr(
        ModelFile, "__getitem__", lambda file, name: read_names.append(name) or read_array(file, name)
    )
    loaded = Counts.load(tmp_path / "graph")
    assert loaded.replace(scenes=1).label_word.sum() == counts.label_word.sum()
    assert {name.partition(".")[0] for name in read_names} == {"label_word"}
    assert pickle.loads(pickle.dumps(loaded)) == counts


def test_replace_changes_only_the_named_tables():
    counts = count_scenes(generate_scenes(20))
    doubled = counts.replace(word_word=counts.word_word * 2)
    assert doubled != counts
    assert (doubled.word_word != counts.word_word * 2).nnz == 0
    assert doubled.replace(word_word=counts.word_word) == counts


def test_add_rejects_other_settings_and_a_shared_file():
    with pytest.raises(ComodalError, match="window 10 against 5"):
        count_scenes([]) + count_scenes([], window=5)
    counts = Counts(CountingOptions(), count_scenes([]).tables, (SourceFile("a.jsonl", "0f"),))
    with pytest.raises(ComodalError, match=r"a\.jsonl"):
        counts + counts


@pytest.mark.parametrize(
    "settings", [{"window": 0}, {"window": 101}, {"window": 2.5}, {"phrases": "no"}, {"tokenizer": "bpe"}]
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(ComodalError, match=next(iter(settings))):
        CountingOptions(**settings)
