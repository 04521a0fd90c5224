"""The audit's single label errors: their ranking, scores, evidence and table."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression

import comodal
from comodal.compute.logistic import fit_logistic
from comodal.concepts.audit import predictors, sampling
from comodal.concepts.audit.error_model import _marginalize
from comodal.io.inputs import to_table
from comodal.io.table_writer import write_table

COLUMNS = ["id", "action", "label", "new_label", "score", "evidence", "text", "accept"]
ANIMALS = ["cow", "dog", "eel", "fox", "gnu", "hen", "ibex", "jay", "kiwi", "lynx", "mole", "newt"]


def generate_scenes(scene_count, max_labels, *, max_noise_words=8, mention_rate=1.0, seed=0):
    """Scenes whose text has each label's word, with `mention_rate`, among noise words."""
    rng = np.random.default_rng(seed)
    scenes = []
    for index in range(scene_count):
        animals = rng.choice(ANIMALS, rng.integers(1, max_labels + 1), replace=False).tolist()
        words = [animal for animal in animals if rng.random() < mention_rate]
        words += [f"w{number}" for number in rng.integers(300, size=rng.integers(2, max_noise_words))]
        labels = [animal.upper() for animal in animals]
        scenes.append({"id": f"s{index}", "labels": labels, "text": " ".join(rng.permutation(words))})
    return scenes


def plant_errors(scenes, actions, count):
    """Change the first `count` scenes, and return the fixes that undo it: (id, action, label, new_label)."""
    rng = np.random.default_rng(1)
    fixes = set()
    for index, scene in enumerate(scenes[:count]):
        action, labels = actions[index % len(actions)], scene["labels"]
        wrong = str(rng.choice([animal.upper() for animal in ANIMALS if animal.upper() not in labels]))
        right = None if action == "remove" else labels.pop()
        labels += [] if action == "add" else [wrong]
        fixes.add((scene["id"], action, *((right, None) if action == "add" else (wrong, right))))
    return fixes


def list_fixes(table):
    return table.select(COLUMNS[:4]).rows()


@pytest.fixture(scope="module")
def planted():
    scenes = generate_scenes(600, 3)
    expected = plant_errors(scenes, ["add", "remove", "replace"], 18)
    return scenes, expected, comodal.suggest_fixes(scenes, min_score=0)


def test_planted_errors_come_first_with_their_evidence(planted):
    _, expected, fixes = planted
    assert fixes.columns == COLUMNS and fixes["accept"].is_null().all()
    assert fixes["score"].is_sorted(descending=True)
    assert set(list_fixes(fixes.filter(pl.col("score") >= 0.5))) == expected
    for fix in fixes.head(len(expected)).to_dicts():
        if fix["action"] == "remove":
            label, _, words = fix["evidence"].removeprefix("looks like ").partition(": ")
            assert label != fix["label"]
        else:
            label, words = fix["new_label"] or fix["label"], fix["evidence"]
        assert words.startswith(label.lower()) and label.lower() in fix["text"].split()


def test_at_zero_every_label_and_three_others_have_a_row(planted):
    scenes, _, fixes = planted
    rows_by_id = fixes.partition_by("id", as_dict=True)
    for scene in scenes:
        rows = rows_by_id[scene["id"],]
        assert sorted(rows.filter(pl.col("action") != "add")["label"]) == sorted(scene["labels"])
        others = rows.filter(pl.col("action") != "remove").select(pl.coalesce("new_label", "label"))
        assert others.height == len(set(others.to_series()) - set(scene["labels"])) == 3


def test_the_order_of_scenes_does_not_matter(planted):
    scenes, _, fixes = planted
    assert_frame_equal(comodal.suggest_fixes(scenes[::-1], min_score=0), fixes, check_exact=True)


def test_a_hundred_single_label_scenes_get_replacements():
    scenes = generate_scenes(100, 1, max_noise_words=4)
    expected = plant_errors(scenes, ["replace"], 3)
    fixes = comodal.suggest_fixes(scenes, min_score=0)
    assert set(list_fixes(fixes.head(3))) == expected
    assert set(fixes["action"]) == {"replace"} and fixes.height == 300
    assert fixes.group_by("id").agg(pl.sum("score"))["score"].max() <= 1.001


def test_scores_add_up_to_the_number_of_errors_and_ignore_length():
    scenes = generate_scenes(3000, 3, max_noise_words=60, mention_rate=0.9)
    expected = plant_errors(scenes, ["add", "remove", "replace"], 240)
    for scene_id, action, label, new_label in list(expected):
        if action == "replace":  # either half of it is right too
            expected |= {(scene_id, "remove", label, None), (scene_id, "add", new_label, None)}
    fixes = comodal.suggest_fixes(scenes, min_score=0.2)
    is_right = pl.Series([fix in expected for fix in list_fixes(fixes)])
    assert is_right.sum() > 100 and fixes["score"].mean() == pytest.approx(is_right.mean(), abs=0.1)
    audited = comodal.audit(scenes).filter(pl.col("id").str.slice(1).cast(int) >= 240)
    assert abs(np.corrcoef(audited["suspicion"], audited["text"].str.len_chars())[0, 1]) < 0.1


def test_a_label_that_others_imply_is_suggested_with_them():
    scenes = generate_scenes(600, 2)
    for index, scene in enumerate(scenes):
        scene["labels"] += ["KITTEN", "CAT"] if index % 5 == 0 else []
    scenes[0]["labels"].remove("CAT")
    fix = comodal.suggest_fixes(scenes).filter(action="add").row(0, named=True)
    assert (fix["id"], fix["label"]) == ("s0", "CAT") and "usually with KITTEN" in fix["evidence"]


def test_a_bounded_sample_and_sparse_weights_find_the_same_errors(planted, monkeypatch):
    scenes, expected, _ = planted
    monkeypatch.setattr(sampling, "_MAX_SAMPLE_SCENES", 400)
    monkeypatch.setattr(sampling, "_MAX_BATCH_SCENES", 250)
    monkeypatch.setattr(predictors, "_MAX_WORK_BY_FOLD_COUNT", {})
    monkeypatch.setattr(predictors, "_MAX_DENSE_WEIGHTS", 0)
    monkeypatch.setattr(predictors, "_MAX_SVM_LABELS", 8)
    assert len(set(list_fixes(comodal.suggest_fixes(scenes).head(18))) & expected) >= 15


@pytest.fixture(scope="module")
def photos():
    """Scenes without text, the fixes of their errors, and a vector for each."""
    scenes = [{"id": scene["id"], "labels": scene["labels"]} for scene in generate_scenes(300, 1)]
    rng = np.random.default_rng(0)
    centres = dict(zip(ANIMALS, rng.normal(size=(12, 300)), strict=True))
    vectors = np.array([centres[scene["labels"][0].lower()] for scene in scenes]) + rng.normal(
        size=(300, 300)
    )
    return scenes, plant_errors(scenes, ["replace"], 6), vectors


def test_vectors_audit_scenes_without_text(photos):
    scenes, expected, vectors = photos
    fixes = comodal.suggest_fixes(scenes, views={"image": vectors}, min_score=0.5)
    assert set(list_fixes(fixes)) == expected
    labels = {scene["id"]: scene["labels"] for scene in scenes}
    for new_label, evidence in fixes.select("new_label", "evidence").rows():
        assert [labels[name] for name in evidence.removeprefix("image is near ").split(", ")] == [
            [new_label]
        ] * 3


def test_vectors_match_by_id_and_may_be_missing_or_repeated(photos, caplog):
    scenes, expected, vectors = photos
    rows = [*range(289, -1, -1), 0, 1]
    view = comodal.View(vectors[rows], [f"photos/s{row}.jpg" for row in rows])
    audited = comodal.audit(scenes, views={"image": view})
    assert set(audited.filter("flagged")["id"]) == {fix[0] for fix in expected}
    assert audited["suspicion"].null_count() == 10 and "10 of 300 scenes have no vector" in caplog.text
    with pytest.raises(comodal.ComodalError, match="299 items, but there are 300 scenes"):
        comodal.audit(scenes, views={"image": vectors[1:]})


def test_the_command_takes_scenes_with_vectors(cli, photos, tmp_path):
    scenes, expected, vectors = photos
    pl.DataFrame(scenes).write_ndjson(path := tmp_path / "scenes.jsonl")
    np.save(tmp_path / "image.npy", vectors)
    spec, output = f"image={tmp_path / 'image.npy'}", tmp_path / "fixes.parquet"
    assert "suggested 6 fixes" in cli("audit", path, spec, "--fixes", output, "--min-score", 0.5).err
    assert set(list_fixes(pl.read_parquet(output))) == expected
    assert "--fixes needs labels" in cli("audit", spec, f"b{spec}", "--fixes", output, fails=True).err
    assert "give --fixes FILE" in cli("audit", path, "--min-score", 0.5, fails=True).err
    assert "from 0 to 1" in cli("audit", path, "--fixes", output, "--min-score", 50, fails=True).err


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_fix_applies_the_table_and_marked_rows_are_not_overwritten(cli, suffix, tmp_path):
    scenes = generate_scenes(200, 1)
    scenes[0]["text"] = "=" + scenes[0]["text"]
    scenes[1]["text"] += " ." * 20_000
    labels = [list(scene["labels"]) for scene in scenes]
    plant_errors(scenes, ["replace"], 4)
    pl.DataFrame(scenes).write_ndjson(path := tmp_path / "scenes.jsonl")
    fixes = tmp_path / f"fixes.{suffix}"
    for _ in range(2):
        cli("audit", path, "--fixes", fixes)
    table = to_table(fixes)
    assert table.filter(id="s0")["text"][0] == scenes[0]["text"]
    assert suffix == "xlsx" or f",'{scenes[0]['text']}," in fixes.read_text()
    cli("fix", path, "--fixes", fixes, "--min-score", 0.5, "-o", tmp_path / "fixed.jsonl")
    assert pl.read_ndjson(tmp_path / "fixed.jsonl")["labels"].to_list() == labels
    write_table(table.with_columns(accept=pl.lit("yes")), fixes)
    assert "marked under accept" in cli("audit", path, "--fixes", fixes, fails=True).err


@pytest.mark.parametrize("max_labels", [1, 3])
def test_fully_labelled_judges_scenes_without_labels_however_many(cli, tmp_path, max_labels):
    scenes = generate_scenes(400, max_labels)
    scenes += [
        {"id": f"e{index}", "labels": [], "text": f"w{index % 300} w{index * 7 % 299} w{index * 11 % 298}"}
        for index in range(400)
    ]
    scenes += [
        {"id": "missing", "labels": [], "text": "w1 cow w2"},
        {"id": "wrong", "labels": ["DOG"], "text": "w3 w4 w5"},
    ]
    path, fixes_path = tmp_path / "scenes.jsonl", tmp_path / "fixes.csv"
    pl.DataFrame(scenes).write_ndjson(path)
    assert "pass --fully-labelled" in cli("audit", path).err
    cli("audit", path, "--fully-labelled", "--fixes", fixes_path, "--min-score", 0.5)
    expected = {("missing", "add", "COW", None), ("wrong", "remove", "DOG", None)}
    assert set(list_fixes(pl.read_csv(fixes_path))) == expected
    assert comodal.audit(scenes, fully_labelled=True)["suspicion"].null_count() == 0


def test_the_logistic_fit_equals_scikit_learns():
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(300, 4)), rng.random(300)
    targets = features @ [2, -1, 0, 1] + rng.logistic(size=300) > 0
    expected = LogisticRegression(fit_intercept=False, tol=1e-8).fit(features, targets, weights).coef_[0]
    signed = (features.T * np.where(targets, 1, -1)).astype(np.float32)
    assert fit_logistic(signed, weights, np.zeros(4)) == pytest.approx(expected, abs=1e-2)


def test_marginals_equal_an_enumeration_of_compatible_edits():
    edits = [{0}, {1}, {2}, {3}, {0, 2}, {0, 3}, {1, 3}]  # a tree, on which belief propagation is exact
    odds = np.random.default_rng(0).exponential(2, len(edits))
    totals, total = np.zeros(4), 0
    for mask in product([False, True], repeat=len(edits)):
        changed = [label for edit, is_made in zip(edits, mask, strict=True) if is_made for label in edit]
        if len(changed) == len(set(changed)):
            totals[changed] += odds[list(mask)].prod()
            total += odds[list(mask)].prod()
    errors, _ = _marginalize(odds[:4], odds[4:], np.array([0, 0, 1]), np.array([2, 3, 3]))
    assert errors == pytest.approx(totals / total)
