import json
import re

import polars as pl
import pytest
from report_pages import find_traces, generate_related_views, generate_scenes, parse_report

import comodal
from comodal import Aligner, ComodalError, ConceptGraph, write_report
from comodal.report.graph.scenes import split_excerpt

LABELS = ["dog", "cat", "couch", "cup", "tree", "bus", "kite", "pear"]


@pytest.fixture(scope="module")
def scenes():
    mislabelled = {
        "id": "mislabelled-scene",
        "labels": ["bus", "kite"],
        "texts": ["A Dog, and a cat, Zanzibar's!"],
    }
    return [*generate_scenes(LABELS, LABELS), mislabelled]


@pytest.fixture(scope="module")
def graph(scenes):
    return ConceptGraph().update(scenes)


def test_the_lexicon_is_the_graphs_and_no_row_appears(graph, tmp_path):
    report = parse_report(write_report(graph, tmp_path / "r.html"))
    assert report.headings == ["Lexicon", "Map", "Similarity"]
    assert not re.search("mislabelled-scene|scene-1|zanzibar", report.text, re.IGNORECASE)
    lexicon = report.lexicon
    assert lexicon["sceneCounts"] == sorted(graph.counts.label_scenes, reverse=True)
    for label, edges in zip(lexicon["labels"], lexicon["labelWords"], strict=True):
        expected = graph.words(label)
        assert [lexicon["words"][word] for word, _ in edges] == expected["word"].to_list()
        assert [weight for _, weight in edges] == pytest.approx(
            list(1000 * expected["probability"]), abs=0.51
        )
    matrix = report.figures[1]["data"][0]["z"]
    assert [row.index(max(row)) for row in matrix] == list(range(len(LABELS)))


def test_scenes_add_the_curve_and_the_audit_with_their_own_text(graph, scenes, tmp_path):
    report = parse_report(write_report(graph, tmp_path / "r.html", scenes=iter(scenes)))
    assert report.headings[3:] == ["Learning curve", "Suspicious scenes", "Duplicates", "Confusions"]
    (curve,) = find_traces(report, "as its first word")
    assert curve["x"] == sorted(set(curve["x"])) and curve["x"][-1] == len(scenes)
    for scene_count, accuracy in zip(curve["x"], curve["y"], strict=True):
        expected = graph.learning_curve(scenes[:scene_count], every=scene_count)["top1"].item()
        assert accuracy == pytest.approx(expected)
    assert curve["y"][0] < curve["y"][-1] == 100
    assert "Scene mislabelled-scene" in report.text and '<span class="chip missing">dog' in report.text
    assert "A <mark>Dog</mark>, and a <mark>cat</mark>, Zanzibar&#39;s!" in report.text


def test_an_excerpt_is_cut_around_the_most_evidence():
    text = "A sofa. " + "filler " * 100 + "The Sofa has sofas' cushions. " + "filler " * 100
    spans = split_excerpt(text, ["sofa", "cushions", "c++"], 80)
    assert spans[1::2] == ["Sofa", "cushions"] and len("".join(spans)) <= 82
    assert spans[0].startswith("…filler") and spans[-1].endswith("…")
    assert split_excerpt("一只狗在跑", ["狗"], 80) == ["一只", "狗", "在跑"]
    assert split_excerpt("no evidence", [], 80) == ["no evidence"]


def test_scenes_from_a_path_or_any_frame_give_the_same_page(graph, scenes, tmp_path):
    expected = parse_report(write_report(graph, tmp_path / "r.html", scenes=scenes)).text
    frame = pl.DataFrame(scenes).rename({"id": "Ref", "labels": "Objects", "texts": "Blurb"})
    frame.write_parquet(path := tmp_path / "scenes.parquet")
    options = {"id_column": "Ref", "label_column": "Objects", "text_column": "Blurb"}
    for data in (path, frame.lazy(), frame.to_pandas(), frame.to_arrow()):
        assert parse_report(write_report(graph, tmp_path / "r.html", scenes=data, **options)).text == expected


def test_views_pairs_and_texts_from_paths_or_frames_give_the_same_page(tmp_path):
    arrays = generate_related_views("ab", items=60)
    space = Aligner(method="linear").fit(arrays).space_
    ids = {name: [f"{name}-{index}" for index in range(60)] for name in arrays}
    frames = {name: pl.DataFrame({"Ref": ids[name], "vector": arrays[name]}) for name in arrays}
    frames["pairs"] = pl.DataFrame(ids)
    frames["texts"] = pl.DataFrame({"id": ids["a"], "Blurb": [f"about {item}" for item in ids["a"]]})
    for name, frame in frames.items():
        frame.write_parquet(tmp_path / f"{name}.parquet")
    pages = set()
    for inputs in (
        {name: tmp_path / f"{name}.parquet" for name in frames},
        {name: frame.lazy() for name, frame in frames.items()},
        {name: frame.to_arrow() for name, frame in frames.items()},
    ):
        options = {"pairs": inputs.pop("pairs"), "texts": inputs.pop("texts"), "text_column": "Blurb"}
        path = write_report(space, tmp_path / "r.html", views=inputs, id_column="Ref", **options)
        pages.add(parse_report(path).text)
    (page,) = pages
    assert "about a-" in page and 'class="item hit"' in page


def test_a_higher_minimum_count_hides_more(tmp_path):
    scenes = generate_scenes(LABELS, LABELS) + [{"labels": ["lamp"], "texts": ["lantern"]}] * 6
    graph = ConceptGraph().update(scenes)
    assert "lantern" in parse_report(write_report(graph, tmp_path / "r.html")).text
    assert "lantern" not in parse_report(write_report(graph, tmp_path / "r.html", min_count=7)).text


@pytest.mark.parametrize(
    ("scenes", "expected_text"),
    [
        ([{"labels": ["dog"], "texts": ["a dog"]}], "No word that names a label is seen 5 times"),
        ([{"labels": ["dog"], "texts": ["a dog"]}] * 9, "Lexicon"),
        ([{"labels": ["dog", "cat"]}] * 9, "No scene has both labels and text"),
        ([{"texts": ["a dog"]}] * 9, "This graph has no labels"),
        (
            [{"labels": ["a", "b", "c"], "texts": ["same"]}] * 9 + [{"labels": ["d"], "texts": ["x"]}],
            "Lexicon",
        ),
        (generate_scenes(LABELS, "狗猫椅杯树车筝梨"), "the name that it has in the whole graph"),
    ],
)
def test_degenerate_graphs(scenes, expected_text, tmp_path):
    graph = ConceptGraph().update(scenes)
    assert expected_text in parse_report(write_report(graph, tmp_path / "r.html", scenes=scenes)).text


def test_an_empty_graph(tmp_path):
    assert "This graph has no labels" in parse_report(write_report(ConceptGraph(), tmp_path / "r.html")).text


@pytest.mark.parametrize(("padding", "is_complete"), [("", True), ("<" * 200, False)])
def test_twenty_thousand_labels_stay_under_ten_megabytes(padding, is_complete, tmp_path):
    scenes = [
        {"labels": [f"label {n + step}{padding}" for step in (0, 1)], "texts": [f"w{n} w{n + 1}"] * 3}
        for n in range(19_999)
    ]
    path = write_report(ConceptGraph(phrases=False).update(scenes), tmp_path / "r.html")
    assert path.stat().st_size < 10_000_000
    report = parse_report(path)
    assert (len(report.lexicon["labels"]) == 20_000) == is_complete
    assert ("of the 20,000 labels" in report.text) != is_complete


def test_concept_vectors(graph, tmp_path):
    report = parse_report(write_report(graph.embed(), tmp_path / "r.html"))
    assert report.headings == ["Lexicon", "Map", "Similarity", "What was chosen"]
    lexicon = report.lexicon
    assert [lexicon["words"][edges[0][0]] for edges in lexicon["labelWords"]] == lexicon["labels"]


def test_the_command_replaces_only_a_page(cli, graph, scenes, tmp_path):
    model, rows, page = tmp_path / "model.html", tmp_path / "scenes.jsonl", tmp_path / "r.html"
    graph.save(model)
    rows.write_text("\n".join(map(json.dumps, scenes)))
    (link := tmp_path / "link.html").symlink_to(rows)
    before = model.read_bytes(), rows.read_bytes()
    for output in (model, rows, link):
        cli("report", model, rows, "-o", output, fails=True)
        with pytest.raises(ComodalError):
            write_report(graph, output, scenes=comodal.read_scenes(rows))
    assert (model.read_bytes(), rows.read_bytes()) == before
    page.write_text("another page")
    cli("report", model, "-o", page, fails=True)
    cli("report", model, "-o", page, "--force")
    cli("report", model, rows, "-o", page, "--title", "Pets & more")
    assert (
        "<h1>Pets &amp; more</h1>" in parse_report(page).text
        and "Suspicious scenes" in parse_report(page).headings
    )


@pytest.mark.parametrize(
    "options",
    [
        {"views": {}},
        {"images": "."},
        {"scenes": []},
        {"min_count": 0},
        {"seed": -1},
        {"label_column": "tags"},
    ],
)
def test_invalid_arguments_write_nothing(graph, options, tmp_path):
    with pytest.raises(ComodalError):
        write_report(graph, tmp_path / "r.html", **options)
    assert not list(tmp_path.iterdir())
