import shutil

import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import hypergeom

import comodal
from comodal.experiments.alignxpert import data_set
from comodal.experiments.alignxpert.options import AlignXpertRunOptions
from comodal.experiments.alignxpert.paper import reproduce
from comodal.experiments.alignxpert.retrieval import Prompts

pytest.importorskip("torch")

SPACES = ("text-space", "image-space", "as-printed", "tuned", "default")
ATTRIBUTES = ("is_yellow", "is_bug", "has_wings")
# Each prompt's text, table, column and value, and its direction among the attributes.
PROMPTS = [
    ("Winged ones", 1, "has_wings", 1, (0, 0, 1)),
    ("Bugs that are yellow", 1, "is_yellow_bug", 1, (1, 1, 0)),
    ("Mythical ones", 1, None, 1, (1, -1, 0)),
    ("It has wings", 2, "has_wings", 1, (0, 0, 1)),
    ("It has no wings", 2, "has_wings", 0, (0, 0, -1)),
]


@pytest.fixture(scope="module")
def creatures(tmp_path_factory):
    """Items whose attributes, and three more factors, show in both views."""
    directory, rng = tmp_path_factory.mktemp("creatures"), np.random.default_rng(0)
    maps = {"image": rng.normal(size=(6, 24)), "text": rng.normal(size=(6, 12))}
    for split, count in {"train": 150, "test": 200}.items():
        (directory / split).mkdir()
        flags = rng.integers(2, size=(count, 3))
        factors = np.hstack([4 * flags - 2, rng.normal(size=(count, 3))])
        for view, matrix in maps.items():
            noise = rng.normal(0, 0.3, (count, matrix.shape[1]))
            np.save(directory / split / f"{view}.npy", (factors @ matrix + noise).astype(np.float32))
        items = pl.DataFrame(flags, ATTRIBUTES).with_columns(
            id=pl.format("{}-{}", pl.lit(split), pl.row_index()),
            is_yellow_bug=pl.col("is_yellow") * pl.col("is_bug"),
        )
        items.write_csv(directory / split / "items.csv")
    columns = ["text", "table", "relevant_column", "relevant_value"]
    pl.DataFrame([prompt[:4] for prompt in PROMPTS], columns, orient="row").write_csv(
        directory / "queries.csv"
    )
    np.save(directory / "queries.npy", 3 * np.array([prompt[4] for prompt in PROMPTS]) @ maps["text"][:3])
    return directory


@pytest.fixture(scope="module")
def options(creatures):
    return {"retrieval": creatures, "classification": creatures, "label": "is_bug", "trials": 1, "steps": 3}


@pytest.fixture(scope="module")
def reproduction(options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    return directory, reproduce(directory, **options)


def test_every_figure_is_written_for_every_space(reproduction):
    directory, results = reproduction
    page = (directory / "alignxpert.html").read_text()
    assert list(results) == [*(f"figure-{n}" for n in range(2, 7)), "section-5.1"]
    assert all(f"<h2>{name.replace('-', ' ').capitalize()}</h2>" in page for name in [*results, "departures"])
    spaces = pl.read_csv(directory / "alignxpert-section-5.1-spaces.csv")
    assert spaces["space"].to_list() == list(SPACES)
    assert spaces["dimension"].head(2).to_list() == [12, 24]
    assert spaces.filter(space="default")["low"][0] > 5 * spaces["chance"][0]
    search = results["section-5.1"].tables["search"]
    assert set(search["space"]) == {"as-printed", "tuned"}
    assert (search["dimension"].min(), search["dimension"].max()) == (12, 24)


def test_retrieval_equals_a_literal_ranking(reproduction, creatures):
    directory, results = reproduction
    space = comodal.load(next((directory / "cells").glob("tuned-*")))
    images = space.transform("image", np.load(creatures / "test" / "image.npy"))
    prompts = space.transform("text", np.load(creatures / "queries.npy"))
    items, by_prompt = pl.read_csv(creatures / "test" / "items.csv"), results["figure-5"].tables["prompts"]
    assert "Mythical ones" not in by_prompt["query"]
    chances = []
    for (text, table, column, value, _), prompt in zip(PROMPTS, prompts, strict=True):
        if column is None:
            continue
        k, relevant = {1: 25, 2: 150}[table], (items[column] == value).to_numpy()
        hits = relevant[np.argsort(-images @ prompt / np.linalg.norm(images, axis=1))[:k]].sum()
        row = by_prompt.filter(space="tuned", query=text).select("precision", "recall", "f1").row(0)
        scales = 100 / np.array([k, relevant.sum(), (k + relevant.sum()) / 2])
        assert row == pytest.approx(hits * scales)
        random = hypergeom(len(relevant), relevant.sum(), k)
        chances.append([*(random.mean() * scales), random.var() * scales[0] ** 2])
    means = results["figure-5"].tables["means"].filter(task="image retrieval")
    *scores, variance = np.mean(chances[:2], axis=0)
    assert means.filter(space="chance").row(0)[-4:] == pytest.approx([*scores, np.sqrt(variance / 2)])
    assert means.filter(space="default")["precision"].item() > 90


def test_the_examples_mark_matches_and_rank_statements(reproduction, creatures):
    _, results = reproduction
    items = pl.read_csv(creatures / "test" / "items.csv")
    symbols = {
        item: ["", "▲ ", "● "][yellow + bug]
        for item, yellow, bug in items.select("id", "is_yellow", "is_bug").iter_rows()
    }
    cells = results["figure-4"].tables["results"].drop("rank").to_numpy().ravel()
    assert len(cells) == 50
    assert all(cell == symbols[cell.split()[-1]] + cell.split()[-1] for cell in cells)
    best = results["figure-3"].tables["scores"].filter(space="default", rank=1)["statement"].item()
    assert best == ("It has wings" if items["has_wings"][0] else "It has no wings")


def test_stress_falls_to_zero_on_principal_axes_and_past_the_width_at_random(reproduction, creatures):
    text = reproduction[1]["figure-2"].tables["stress"].filter(view="text")
    stress, random = (
        dict(text.select("dimension", name).iter_rows()) for name in ("stress", "random_stress")
    )
    rows = np.load(creatures / "test" / "text.npy").astype(float)
    rows -= rows.mean(axis=0)
    before, after = pdist(rows), pdist(rows @ np.linalg.svd(rows)[2][:2].T)
    assert stress[2] == pytest.approx(np.linalg.norm(before - after) / np.linalg.norm(before), rel=1e-4)
    assert stress[12] == pytest.approx(0, abs=1e-5)
    assert 0 < random[32] < random[2]


def test_classification_is_compared_with_the_majority_class(reproduction):
    metrics = reproduction[1]["figure-6"].tables["metrics"]
    assert metrics["space"].to_list() == [*SPACES, "majority class"]
    assert metrics["auroc"][-1] == 0.5
    assert metrics.filter(space="default")["auroc"].item() > 0.95
    assert reproduction[1]["figure-6"].notes[0].endswith("tuned, default.")


def test_classes_drawn_at_random_are_reported_as_chance(creatures, tmp_path):
    directory, rng = shutil.copytree(creatures, tmp_path / "data"), np.random.default_rng(0)
    for path in sorted(directory.glob("*/items.csv")):
        items = pl.read_csv(path)
        items.select("id", coin=rng.integers(2, size=items.height)).write_csv(path)
    results = reproduce(tmp_path, classification=directory, only="figure-6", spaces=["text-space"], trials=1)
    assert results["figure-6"].notes[0].endswith("No space beats chance.")


def test_the_command_reuses_the_spaces(cli, reproduction, creatures, monkeypatch):
    directory, results = reproduction
    monkeypatch.setattr(data_set, "fit", None)
    arguments = ["--retrieval", creatures, "--steps", 3, "--spaces", "tuned", "default", "-o", directory]
    printed = cli("reproduce", "alignxpert", *arguments)
    assert "leaving out figure-6, which needs --classification" in printed.err
    before = results["figure-5"].tables["means"].filter(pl.col("space").is_in(["tuned", "default", "chance"]))
    after = pl.read_csv(directory / "alignxpert-figure-5-means.csv")
    assert after["precision"].to_list() == pytest.approx(before["precision"].to_list())


def save_with_ids(path, ids):
    """Convert a .npy file to a .npz file with ids, in another order, as `encode` may give."""
    order = np.argsort(ids)[::-1]
    np.savez(path.with_suffix(".npz"), ids=np.array(ids)[order], vectors=np.load(path)[order])
    path.unlink()


def test_vectors_with_ids_pair_by_them(reproduction, creatures, tmp_path):
    directory = shutil.copytree(creatures, tmp_path / "data")
    for path in directory.glob("*/image.npy"):
        save_with_ids(path, pl.read_csv(path.parent / "items.csv")["id"].to_list())
    save_with_ids(directory / "queries.npy", list("01234"))
    results = reproduce(tmp_path, retrieval=directory, only="figure-5", spaces=["text-space"])
    clean = reproduction[1]["figure-5"].tables["prompts"].filter(space="text-space")
    assert results["figure-5"].tables["prompts"].equals(clean)


def add_patterns(directory, pattern):
    """Answer the prompts about wings from a caption, in place of the column `has_wings`."""
    is_about_wings = pl.col("relevant_column") == "has_wings"
    pl.read_csv(directory / "queries.csv").with_columns(
        pl.col("relevant_column").replace("has_wings", "caption"),
        pattern=pl.when(is_about_wings).then(pl.lit(pattern)),
    ).write_csv(directory / "queries.csv")
    captions = pl.col("has_wings").replace_strict({1: "It has Wings.", 0: "It swings."})
    path = directory / "test/items.csv"
    pl.read_csv(path).with_columns(caption=captions).drop("has_wings").write_csv(path)


def test_answers_derived_from_captions_equal_the_attribute_and_are_declared(
    reproduction, creatures, tmp_path
):
    directory = shutil.copytree(creatures, tmp_path / "data")
    add_patterns(directory, r"\bwings?\b")
    results = reproduce(tmp_path, retrieval=directory, only=["figure-4", "figure-5"], spaces=["text-space"])
    expected = reproduction[1]["figure-5"].tables["prompts"].filter(space="text-space")
    assert results["figure-5"].tables["prompts"].equals(expected)
    assert "3 prompts are derived by matching words in the column caption" in results["figure-5"].notes[-1]


@pytest.mark.parametrize(
    ("figure", "table", "metric"), [("figure-5", "means", "precision"), ("figure-6", "metrics", "accuracy")]
)
def test_differences_equal_those_of_the_means(reproduction, figure, table, metric):
    tables = reproduction[1][figure].tables
    assert tables["differences"].height % 10 == 0
    for row in tables["differences"].iter_rows(named=True):
        means = tables[table].filter(task=row["task"]) if "task" in row else tables[table]
        values = dict(means.select("space", metric).iter_rows())
        assert row["difference"] == pytest.approx(values[row["space"]] - values[row["baseline"]], abs=1e-9)
        assert row["low"] - 1e-9 <= row["difference"] <= row["high"] + 1e-9


def test_three_tables_of_which_one_has_only_training_rows(cli, creatures, tmp_path):
    for split, views in {"train": ("genes", "lipids", "proteins"), "test": ("genes", "lipids")}.items():
        (directory := tmp_path / "data" / split).mkdir(parents=True)
        items = pl.read_csv(creatures / split / "items.csv").select("id", "is_bug")
        items.write_csv(directory / "classes.csv")
        for view, rows in zip(views, np.hsplit(np.load(creatures / split / "image.npy"), 3), strict=False):
            pl.DataFrame(rows).insert_column(0, items["id"]).reverse().write_csv(directory / f"{view}.csv")
    arguments = ["--classification", tmp_path / "data", "--items", "classes.csv", "--trials", 1, "--steps", 3]
    arguments += ["--views", "genes", "lipids", "proteins", "-o", tmp_path]
    cli("reproduce", "alignxpert", *arguments, "--spaces", "proteins-space", "tuned")
    metrics = pl.read_csv(tmp_path / "alignxpert-figure-6-metrics.csv")
    assert metrics["space"].to_list() == ["proteins-space", "tuned", "majority class"]
    assert metrics["auroc"].head(2).min() > 0.95
    assert comodal.load(next((tmp_path / "cells").glob("tuned-*"))).views == ["genes", "lipids", "proteins"]
    assert "used only to fit the spaces" in (tmp_path / "alignxpert.html").read_text()


def replace_in_file(name, old, new):
    return lambda directory: (directory / name).write_text((directory / name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (None, ["--spaces", "clip"], "unknown space 'clip'"),
        (None, ["--views", "image", "image"], "two or more different files"),
        (None, ["--views", "text", "image", "sound"], "0 files of vectors called sound"),
        (lambda directory: (directory / "test/text.npy").unlink(), [], "0 files of vectors called text"),
        (lambda directory: (directory / "queries.npy").unlink(), [], "0 files of vectors called queries"),
        (lambda directory: add_patterns(directory, "(wings"), [], "is not a regular expression"),
        (None, ["--text-view", "lore"], "0 files of vectors called lore"),
        (None, ["--only", "figure-3", "--item", "Nobody"], "unknown test item 'Nobody'"),
        (None, ["--only", "figure-6"], "needs --classification"),
        (None, ["--min-count", 2], "--min-count is not for alignxpert"),
        (None, ["scenes.jsonl"], "reads no scenes"),
        (
            replace_in_file("queries.csv", "has_wings", "has_fins"),
            [],
            "prompt 1: the test items have no column",
        ),
        (replace_in_file("queries.csv", "Mythical", "Winged"), [], "a text of its own"),
        (replace_in_file("test/items.csv", "test-1,", "test-0,"), [], "a different value in each row"),
        (lambda directory: np.save(directory / "test/text.npy", np.ones((9, 12))), [], "has 9 rows"),
        (lambda directory: np.save(directory / "test/text.npy", np.ones((200, 5))), [], "has 5 columns"),
        (lambda directory: np.save(directory / "queries.npy", np.ones((5, 5))), [], "has 5 columns"),
        (lambda directory: save_with_ids(directory / "test/text.npy", range(200)), [], "but not 'test-0'"),
        (lambda directory: shutil.rmtree(directory / "train"), [], "items.csv"),
    ],
)
def test_invalid_input_gets_one_error_line_before_any_fit(
    cli, creatures, tmp_path, damage, arguments, message
):
    directory = shutil.copytree(creatures, tmp_path / "data")
    if damage:
        damage(directory)
    failed = cli("reproduce", "alignxpert", "--retrieval", directory, "-o", tmp_path, *arguments, fails=True)
    assert message in failed.err
    assert "fitting" not in failed.err


def test_decimal_points_and_capitalized_headers_give_the_same_answers(creatures, tmp_path):
    def read_answers(directory):
        prompts = Prompts.read(data_set.MultiViewDataSet(directory, AlignXpertRunOptions(), None))
        return [prompts.build_relevance(task).rows() for task in "12"]

    edited = shutil.copytree(creatures, tmp_path / "edited")
    items_path, queries_path = edited / "test" / "items.csv", edited / "queries.csv"
    pl.read_csv(items_path).cast({"is_bug": pl.Float64}).rename({"id": "ID"}).write_csv(items_path)
    pl.read_csv(queries_path).cast({"table": pl.Float64}).rename(str.upper).write_csv(queries_path)
    assert read_answers(edited) == read_answers(creatures)
