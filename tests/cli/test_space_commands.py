import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_spaces import DIM, build_identity_space, sample_normal

from comodal.data.view import View
from comodal.io.views.reader import read_view

IDS = [f"item{index:02}" for index in range(60)]
CLASSES = ["x", "y", "z"] * 20


@pytest.fixture(autouse=True)
def space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    space = build_identity_space(hub_correction=True)
    space.items = {"b": View(np.eye(3, DIM), CLASSES[:3])}
    space.save("space")
    latent_vectors = sample_normal(60, DIM) + 6 * np.tile(np.eye(3, DIM), (20, 1))
    for name in "ab":
        np.savez(name, ids=IDS, vectors=latent_vectors + sample_normal(60, DIM, seed=ord(name)) / 9)
    np.save("bare", latent_vectors)
    pl.DataFrame({"id": IDS, "kind": CLASSES}).write_csv("classes.csv")
    return space


@pytest.mark.parametrize("suffix", [".npz", ".parquet", ".npy"])
def test_search_accepts_output_of_transform(cli, space, suffix):
    cli("transform", "space", "b=b.npz", "--role", "gallery", "-o", "index" + suffix)
    expected = space.transform("b", read_view("b.npz"), role="gallery")
    np.testing.assert_array_equal(read_view("index" + suffix).vectors, expected)
    ids = ["--ids", "b=classes.csv"] if suffix == ".npy" else []
    cli(
        "search",
        "space",
        "--queries",
        "a=a.npz",
        "--gallery",
        f"b=index{suffix}",
        *ids,
        "-k",
        3,
        "-o",
        "top.parquet",
    )
    top = space.search({"a": read_view("a.npz")}, {"b": read_view("b.npz")}, k=3)
    assert_frame_equal(pl.read_parquet("top.parquet"), top)


def test_search_selects_and_prints_carried_items(cli):
    lines = cli(
        "search", "space", "--queries", "b", "--item", "y", "--gallery", "b", "-k", 2
    ).out.splitlines()
    assert [line.split() for line in lines] == [
        ["query", "rank", "item", "score"],
        ["y", "1", "y", "1.0000"],
        ["y", "2", "x", "0.0000"],
    ]


def test_typed_queries_and_prompts_use_the_recorded_encoder(cli, monkeypatch):
    def encode_stub(space, modality, inputs, *, view=None, device="cpu"):
        return "b", View(np.eye(DIM)[["xyz".index(text[-1]) for text in inputs]], inputs)

    monkeypatch.setattr("comodal.spaces.querying.query_encoding.encode_queries", encode_stub)
    cli(
        "search", "space", "--text", "an x", "--text", "a z", "--gallery", "a=a.npz", "-k", 1, "-o", "top.csv"
    )
    results = pl.read_csv("top.csv")
    assert [(query, CLASSES[IDS.index(item)]) for query, _, item, _ in results.rows()] == [
        ("an x", "x"),
        ("a z", "z"),
    ]
    cli(
        "classify",
        "space",
        "a=a.npz",
        "--prompt",
        "x=an x",
        "--prompt",
        "y",
        "--prompt",
        "z",
        "-o",
        "labels.csv",
    )
    assert pl.read_csv("labels.csv")["label"].to_list() == CLASSES


def test_evaluate_gives_each_kind_of_table(cli, space):
    views = {name: read_view(f"{name}.npz") for name in "ab"}

    def run_evaluate(*arguments):
        cli("evaluate", "space", *arguments, "-o", "table.parquet", "--force")
        return pl.read_parquet("table.parquet")

    view_specs = "a=a.npz", "b=b.npz"
    assert run_evaluate(*view_specs, "-k", 3, "--no-hub-correction").equals(
        space.evaluate(views, k=3, hub_correction=False)
    )
    assert run_evaluate(*view_specs, "--stress", "--dim", 2).equals(space.evaluate_geometry(views, dims=[2]))
    by_class = run_evaluate(*view_specs, "--classes", "classes.csv", "-k", 5)
    assert by_class.select("from", "to", "precision", "recall").rows() == [
        ("a", "b", 100, 25),
        ("b", "a", 100, 25),
    ]
    assert (
        run_evaluate("a=bare.npy", "--classes", "classes.csv", "-k", 5, "--per-query")["relevant"].to_list()
        == [19] * 60
    )
    pl.DataFrame({"query": IDS[:2], "item": IDS[:2]}).write_csv("relevant.csv")
    assert run_evaluate(*view_specs, "--relevance", "relevant.csv", "-k", 4, "--no-hub-correction").select(
        "queries", "precision"
    ).rows() == [(2, 25)]


def test_evaluate_reads_a_pair_file(cli, space):
    pl.DataFrame({"a": IDS[:20], "b": IDS[:20]}).write_csv("pairs.csv", separator=";")
    cli("evaluate", "space", "a=a.npz", "b=b.npz", "--pairs", "pairs.csv", "-o", "recall.parquet")
    assert pl.read_parquet("recall.parquet")["queries"][:2].to_list() == [20, 20]


def test_classify_prints_metrics_and_writes_predictions(cli):
    out = cli("classify", "space", "a=bare.npy", "--labels", "classes.csv", "-o", "predicted.csv").out
    assert [line.split()[0] for line in out.splitlines()] == ["model", "head", "majority"]
    predicted = pl.read_csv("predicted.csv")
    assert predicted.height == 60
    assert predicted["label"].to_list() == [CLASSES[row] for row in predicted["id"]]
    out = cli("classify", "space", "a=a.npz", "b=b.npz", "--prompts", "b", "--labels", "classes.csv").out
    assert out.splitlines()[1].split()[:3] == ["zero-shot", "60", "100.0000"]


def test_options_by_view_may_name_the_prompts_view(cli):
    pl.DataFrame({"good": np.eye(3, DIM), "bad": -np.eye(3, DIM)}).write_parquet("prompts.parquet")
    pl.DataFrame({"id": CLASSES[:3]}).write_csv("names.csv")
    classify = "classify", "space", "a=a.npz", "--prompts", "b=prompts.parquet", "--vector-column", "b=good"
    cli(*classify, "--ids", "b=names.csv", "-o", "labels.csv")
    assert pl.read_csv("labels.csv")["label"].to_list() == CLASSES
    assert "names the view 'c'" in cli(*classify, "--ids", "c=names.csv", fails=True).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("transform space a=a.npz -o a.npz", "also an input"),
        ("transform space c=a.npz -o out.npz", "unknown view 'c'"),
        ("search space --gallery b=b.npz", "give the queries"),
        ("search space --queries a --gallery b=b.npz", "carries no 'a' items"),
        ("search space --queries a=a.npz --gallery b=b.npz -k 0", "at least 1"),
        ("evaluate space a=a.npz", "two or more"),
        ("evaluate space --stress", "need test data"),
        ("classify space --labels classes.csv", "give the items"),
    ],
)
def test_invalid_arguments_print_an_error(cli, line, message):
    assert message in cli(*line.split(), fails=True).err
