"""Tagging and the audit."""

import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xxhash
from polars.testing import assert_frame_equal

import comodal
from comodal.concepts.audit import audit_batches, summarize
from comodal.concepts.audit.sampling import read_keyed_scenes
from comodal.concepts.audit.tables import AUDIT_SCHEMA
from comodal.concepts.lexicon.partial_regression import LabelRegression
from comodal.concepts.tagging import count_model, tag
from comodal.concepts.tagging.count_model import CountModel
from comodal.data.scenes import Scenes, SceneShard
from comodal.experiments.household import simulate
from comodal.io import external_sort
from comodal.io.inputs import to_scenes

MISLABELLED_SCENE = {
    "id": "wrong",
    "labels": ["bathtub", "towel"],
    "texts": ["A bicycle and a helmet.", "The bicycle."],
}


@pytest.fixture(scope="module")
def scenes():
    return simulate(2500)


@pytest.fixture(scope="module")
def graph(scenes):
    return comodal.ConceptGraph(phrases=False).update(scenes)


@pytest.fixture(scope="module")
def audited(scenes):
    return comodal.audit([*scenes.to_dicts(), MISLABELLED_SCENE])


def get_row(table, scene_id):
    return table.row(by_predicate=pl.col("id") == scene_id, named=True)


def test_features_are_square_roots_of_text_fractions(graph):
    model = CountModel(graph.counts, 2)
    texts = pl.Series([["Dog, dog, cat!", "a DOG zzz", "..."], [], ["zzz"]])
    features = model.extract_features(texts)[0].toarray()
    weights_by_word = {model.words[int(n)]: features[0, n] for n in np.flatnonzero(features[0])}
    assert weights_by_word == pytest.approx({"dog": 1, "cat": 0.5**0.5, "a": 0.5**0.5})
    assert not features[1:].any()


def test_estimates_are_the_gaussian_conditional_mean(graph):
    counts, model = graph.counts, CountModel(graph.counts, min_count=1)
    regression = LabelRegression(counts)
    slopes, noise = count_model._fit_word_model(regression, counts.text_label_word, counts.word_texts)
    slopes, priors = slopes.toarray(), counts.label_texts / counts.texts
    covariance = counts.text_label_label.toarray() / counts.texts - np.outer(priors, priors)
    features = model.extract_features(pl.Series([["a dog on the sofa"], ["the kettle", "a mug"]]))[0]
    centered_features = features.toarray() - counts.word_texts / counts.texts
    expected = priors + centered_features @ np.linalg.solve(
        slopes.T @ covariance @ slopes + np.diag(noise), slopes.T @ covariance
    )
    assert model.estimate_labels(features) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("grouped", [False, True])
def test_tags_depend_on_the_text_and_not_on_existing_labels(scenes, graph, monkeypatch, grouped):
    if grouped:
        monkeypatch.setattr(count_model, "MAX_EXACT_LABELS", 1)
        monkeypatch.setattr(count_model, "_LABEL_GROUP_SIZE", 8)
        graph = comodal.ConceptGraph(phrases=False).update(scenes)  # a graph caches its tagger
    tags = graph.tag(MISLABELLED_SCENE, k=3)
    assert tags.columns == ["id", "label", "score"]
    assert tags["label"][:2].to_list() == ["bicycle", "person"]  # every bicycle scene has a person
    assert 1 >= tags["score"][0] >= tags["score"][1] > 0.4 > tags["score"][2] > 0
    assert_frame_equal(tags, graph.tag({"id": "wrong", "texts": MISLABELLED_SCENE["texts"]}, k=3))
    assert graph.tag(MISLABELLED_SCENE, k=999).height == len(graph.counts.labels)
    assert graph.tag(MISLABELLED_SCENE, min_score=0.4).height == 2


def test_scenes_without_a_known_word_get_no_tags(graph, caplog):
    tags = graph.tag([{"texts": []}, {"texts": ["zzz"]}, {"texts": ["a towel"]}], k=1)
    assert tags.drop("score").rows() == [("2", "towel")]
    assert "2 of 3 scenes" in caplog.text
    assert graph.tag([]).schema == tags.schema


def test_the_library_and_the_command_return_equal_tags(cli, scenes, tmp_path):
    rare = [{"labels": ["dog"], "texts": ["a borzoi"]}] * 5
    (graph := comodal.ConceptGraph().update(scenes).update(rare)).save(tmp_path / "graph")
    (tmp_path / "new.jsonl").write_text('{"id": "new", "texts": ["borzoi"]}')
    cli("tag", tmp_path / "graph", tmp_path / "new.jsonl", "-o", tmp_path / "tags.parquet")
    tags = graph.tag({"id": "new", "texts": ["borzoi"]})
    assert tags["label"][0] == "dog" and tags.equals(pl.read_parquet(tmp_path / "tags.parquet"))


def test_the_audit_ranks_every_scene_and_explains_the_mislabelled_one(scenes, audited):
    assert audited.schema == AUDIT_SCHEMA
    assert sorted(audited["id"]) == sorted([*scenes["id"], "wrong"])
    assert audited["suspicion"].is_sorted(descending=True, nulls_last=True)
    first = audited.row(0, named=True)
    assert (first["id"], first["flagged"], first["missing_labels"][0]) == ("wrong", True, "bicycle")
    assert set(first["unsupported_labels"]) == {"bathtub", "towel"}
    assert set(first["evidence"]) == {"bicycle", "helmet"}
    assert audited["flagged"].mean() < 0.01


def test_scenes_without_text_are_not_scored(audited):
    without_text = audited.filter(pl.col("text") == "")
    assert without_text.height == audited["suspicion"].null_count() > 0
    assert not without_text["flagged"].any()


def test_duplicates_do_not_lower_a_scenes_suspicion(scenes):
    texts = ["A bicycle by zorp quux.", "The blip bicycle"]
    copies = [
        {
            "id": f"copy{n}",
            "labels": ["bathtub"],
            "texts": [text.upper() for text in texts[::-1]] if n % 2 else texts,
        }
        for n in range(60)
    ]
    alone = get_row(comodal.audit([*scenes.to_dicts(), copies[0]]), "copy0")
    with_copies = comodal.audit([*scenes.to_dicts(), *copies]).filter(pl.col("id").str.starts_with("copy"))
    assert alone["flagged"]
    assert with_copies["suspicion"].to_list() == pytest.approx([alone["suspicion"]] * 60, abs=1e-2)


def test_no_labels_means_empty_when_rare_and_unlabelled_when_common(scenes, caplog):
    unlabelled = {"id": "unlabelled", "texts": ["A dog and a bicycle."]}
    rare = get_row(comodal.audit([*scenes.to_dicts(), unlabelled]), "unlabelled")
    assert rare["flagged"]
    common = comodal.audit([*scenes.to_dicts(), *scenes.select("texts")[:900].to_dicts(), unlabelled])
    assert get_row(common, "unlabelled")["suspicion"] is None
    assert {"dog", "bicycle"} <= set(get_row(common, "unlabelled")["missing_labels"]) & set(
        rare["missing_labels"]
    )
    assert "not labelled yet" in caplog.text


def test_the_audit_handles_tiny_and_invalid_inputs():
    assert comodal.audit(MISLABELLED_SCENE)["suspicion"].to_list() == [None]
    assert not comodal.audit(simulate(6))["flagged"].any()
    with pytest.raises(comodal.ComodalError, match="both labels and text"):
        comodal.audit([{"labels": ["a"]}, {"texts": ["b"]}])
    with pytest.raises(comodal.ComodalError, match="threshold"):
        comodal.audit(MISLABELLED_SCENE, threshold=float("nan"))


def test_a_long_tail_of_rare_labels_is_not_suspicious():
    rng = np.random.default_rng(0)
    scenes = [
        {"labels": [f"l{n}" for n in labels], "texts": " ".join(f"w{n}" for n in (*labels, *noise_words))}
        for labels, noise_words in zip(
            rng.integers(0, 1200, (1200, 2)), rng.integers(1200, 4000, (1200, 12)), strict=True
        )
    ]
    assert comodal.audit(scenes)["flagged"].mean() < 0.01


def test_sorting_on_disk_gives_the_same_audit_and_removes_its_files(scenes, monkeypatch, tmp_path):
    sharded = Scenes((SceneShard(lambda: scenes.iter_slices(700)),))
    expected = comodal.audit(sharded)
    monkeypatch.setattr(external_sort, "_SEGMENT_BYTES", 100_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    batches = list(audit_batches(sharded))
    assert len(batches) > 3
    assert_frame_equal(pl.concat(batches), expected, check_exact=True)
    assert_frame_equal(expected.sort("id"), comodal.audit(scenes).sort("id"), abs_tol=1e-5)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("distinct_count", [1, 4, 1000])
def test_the_external_sort_is_stable_and_yields_bounded_batches(monkeypatch, distinct_count):
    rng = np.random.default_rng(0)
    table = pl.DataFrame(
        {
            "score": pl.Series(rng.integers(distinct_count, size=3000)).replace(0, None),
            "id": rng.integers(distinct_count, size=3000).astype(str),
            "input_index": np.arange(3000),
        }
    )
    monkeypatch.setattr(external_sort, "_SEGMENT_BYTES", 50_000)
    batches = list(external_sort.sort_batches(table.iter_slices(333), {"score": True, "id": False}))
    expected = sorted(table.rows(), key=lambda row: (-(row[0] or 0), row[1]))
    assert pl.concat(batches).rows() == expected
    assert max(batch.height for batch in batches) < 300


def test_fold_keys_are_the_minimum_xxhash_of_the_texts():
    def hash_text(text):
        return sum(xxhash.xxh3_64_intdigest(word.encode()) for word in text.split()) % 2**64

    texts = [[f"a dog{suffix}", f"the café{suffix} is open"] for suffix in "abcdefghijkl"]
    (batch,) = read_keyed_scenes(
        to_scenes([{"texts": scene_texts} for scene_texts in [*texts, []]]), [], "folds"
    )
    assert batch["key"].to_list() == [*(min(map(hash_text, pair)) for pair in texts), None]


def test_paths_and_frames_give_equal_tags_and_audits(scenes, graph, tmp_path):
    native = (
        scenes.filter(pl.col("texts").list.len() > 0).head(300).with_columns(pl.col("texts").list.head(1))
    )
    table = native.select(
        Ref="id", Things=pl.col("labels").list.join(";"), Blurb=pl.col("texts").list.first()
    )
    path = tmp_path / "scenes.csv"
    table.write_csv(path)
    options = {"id_column": "Ref", "label_column": "Things", "label_separator": ";", "text_column": "Blurb"}
    expected_audit, expected_tags = comodal.audit(native), graph.tag(native)
    pandas_table = pd.DataFrame(table.to_dict(as_series=False))
    for data in (path, str(path), [path], table, table.lazy(), table.to_arrow(), pandas_table):
        assert_frame_equal(comodal.audit(data, **options), expected_audit)
        assert_frame_equal(tag(graph.counts, data, **options), expected_tags)


def test_the_summary_counts_by_label(audited):
    scored = audited.drop_nulls("suspicion").to_dicts()
    for label, scenes, flagged, missing, unsupported in summarize(audited).rows():
        assert scenes == sum(label in scene["labels"] for scene in scored)
        assert flagged == sum(label in scene["labels"] and scene["flagged"] for scene in scored)
        assert missing == sum(label in scene["missing_labels"] for scene in scored)
        assert unsupported == sum(label in scene["unsupported_labels"] for scene in scored)


def test_the_tag_and_audit_commands(cli, scenes, graph, tmp_path):
    file, model = tmp_path / "scenes.jsonl", tmp_path / "graph.comodal"
    scenes.vstack(pl.DataFrame([MISLABELLED_SCENE])).write_ndjson(file)
    graph.save(model)
    cli("tag", model, file, "-k", 1, "-o", tmp_path / "tags.parquet")
    assert get_row(pl.read_parquet(tmp_path / "tags.parquet"), "wrong")["label"] == "bicycle"

    printed = cli("audit", file, "-k", 3)
    assert [line.split()[0] for line in printed.out.splitlines()[:2]] == ["id", "wrong"]
    assert len(printed.out.splitlines()) == 4
    assert "-o FILE writes all" in printed.err
    cli("audit", file, "-o", tmp_path / "audit.jsonl", "--summary", tmp_path / "labels.csv")
    written = pl.read_ndjson(tmp_path / "audit.jsonl", schema=AUDIT_SCHEMA)
    assert written.height == scenes.height + 1
    assert_frame_equal(pl.read_csv(tmp_path / "labels.csv"), summarize(written))
    for option in ("-o", "--summary"):
        assert "also an input" in cli("audit", file, option, file, fails=True).err


def test_with_two_labels_and_one_a_scene_a_swap_is_flagged():
    words_by_label = {
        "cow": ["cow", "cattle", "calf", "herd"],
        "elephant": ["elephant", "tusk", "trunk", "ivory"],
    }
    rng = np.random.default_rng(0)
    scenes = [
        {"label": label, "text": f"{' '.join(rng.choice(words, 2))} number {n}"}
        for n in range(100)
        for label, words in words_by_label.items()
    ]
    for scene in scenes[:10]:
        scene["label"] = "cow" if scene["label"] == "elephant" else "elephant"
    flagged = comodal.audit(scenes).filter("flagged")["id"].cast(int)
    assert len(flagged) >= 7 and flagged.max() < 10
