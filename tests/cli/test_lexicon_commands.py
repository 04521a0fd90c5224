import networkx as nx
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import comodal
from comodal.experiments.household import simulate


@pytest.fixture(scope="module")
def graph_directory(tmp_path_factory):
    graph_directory = tmp_path_factory.mktemp("household")
    scenes = pl.concat([simulate(1200), simulate(1).with_columns(texts=pl.lit(["a secret"]))])
    scenes.write_ndjson(graph_directory / "scenes.jsonl")
    comodal.ConceptGraph().update(scenes).save(graph_directory / "graph.comodal")
    return graph_directory


@pytest.fixture
def graph(graph_directory, monkeypatch):
    monkeypatch.chdir(graph_directory)
    return comodal.load("graph.comodal")


@pytest.mark.parametrize(
    ("command_line", "call"),
    [
        ("words", lambda graph: graph.words()),
        ("words dog cup -k 2 --score cross", lambda graph: graph.words(["dog", "cup"], k=2, score="cross")),
        ("words --no-phrases --min-count 90", lambda graph: graph.words(phrases=False, min_count=90)),
        ("labels Sofa mug", lambda graph: graph.labels(["sofa", "mug"])),
        ("related --word leash", lambda graph: graph.related(word="leash")),
        ("related --label dog --score paper", lambda graph: graph.related(label="dog", score="paper")),
        ("relations couch", lambda graph: graph.relations("couch")),
        ("evaluate --score all --all-labels", lambda graph: graph.evaluate(score="all", all_labels=True)),
        (
            "evaluate scenes.jsonl --curve --every 700",
            lambda graph: graph.learning_curve(comodal.read_scenes("scenes.jsonl"), every=700),
        ),
    ],
)
def test_commands_equal_the_library_calls(cli, graph, tmp_path, command_line, call):
    command, *options = command_line.split()
    cli(command, "graph.comodal", *options, "-o", tmp_path / "table.parquet")
    assert_frame_equal(pl.read_parquet(tmp_path / "table.parquet"), call(graph))


def test_words_prints_a_table(cli, graph):
    lines = [line.split() for line in cli("words", "graph.comodal", "couch", "-k", 2).out.splitlines()]
    assert lines[0] == ["label", "rank", "word", "probability"]
    assert [line[:3] for line in lines[1:]] == [["couch", "1", "couch"], ["couch", "2", "sofa"]]


def test_evaluate_reads_a_gold_file(cli, graph, tmp_path):
    (tmp_path / "gold.csv").write_text("Label;Word\ncouch;Sofa\ndog;dogs\n")
    row = cli("evaluate", "graph.comodal", "--gold", tmp_path / "gold.csv").out.splitlines()[1].split()
    assert row[1:5] == ["gold", "2", "50.0000", "100.0000"]


@pytest.mark.parametrize(("baselines", "expected_baselines"), [("none", []), ("random", ["random"])])
def test_zero_shot(cli, graph, tmp_path, baselines, expected_baselines):
    options = ["--pairs", 5, "--trials", 2, "--protocol", "strict", "--baselines", baselines]
    cli("evaluate", "graph.comodal", "--zero-shot", *options, "-o", tmp_path / "table.parquet")
    table = pl.read_parquet(tmp_path / "table.parquet").select("method", "protocol", "pairs", "trials")
    assert table.rows() == [(method, "strict", 5, 2) for method in ["closed-form", *expected_baselines]]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("labels secret", "pass --min-count 1"),
        ("related", "--word W or --label L"),
        ("words -o graph.comodal", "also an input"),
        ("evaluate --pairs 5", "--pairs requires --zero-shot"),
        ("evaluate --zero-shot --score cross", "--score cannot be combined with --zero-shot"),
        ("evaluate --curve", "needs the scene files"),
        ("evaluate scenes.jsonl", "add --curve"),
        ("evaluate --gold scenes.jsonl", "label and word"),
    ],
)
def test_invalid_arguments_fail(cli, graph, command_line, message):
    command, *options = command_line.split()
    assert message in cli(command, "graph.comodal", *options, fails=True).err


def test_export_rejects_an_unknown_format_and_a_file_as_directory(graph, tmp_path):
    with pytest.raises(comodal.ComodalError, match="unknown format 'xml'"):
        graph.export(tmp_path, format="xml")
    with pytest.raises(comodal.ComodalError, match="is a file"):
        graph.export("graph.comodal")


def test_networkx_opens_the_export(graph, tmp_path):
    lexicon, nodes, edges = (pl.read_csv(path) for path in graph.export(tmp_path / "out", k=3))
    assert_frame_equal(lexicon, graph.words(k=3))
    network = nx.from_pandas_edgelist(edges.to_pandas(), edge_attr=True)
    assert network.number_of_edges() == edges.height
    assert set(network) <= set(nodes["id"])
    assert nodes["id"].is_unique().all()
    assert "secret" not in nodes["label"]
    assert network["label:dog"]["word:dog"]["weight"] == pytest.approx(graph.words("dog")["probability"][0])
    assert network.has_edge("label:teddy bear", "word:teddy bear")
    for kind, name in [("word", "leash"), ("label", "couch")]:
        for _, other, weight in graph.related(**{kind: name}, k=3).rows():
            assert network[f"{kind}:{name}"][f"{kind}:{other}"]["weight"] == pytest.approx(weight)
