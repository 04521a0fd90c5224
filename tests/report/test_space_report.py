import base64
import re

import numpy as np
import polars as pl
import pytest
from PIL import Image
from report_pages import find_traces, generate_related_views, parse_report

from comodal import Aligner, ComodalError, View, write_report
from comodal.report.page import shorten_names

WITH_DATA = ["Recall on the data", "Joint map", "Stress", "Before and after", "Example queries"]
IDS = [f"item-{n}" for n in range(160)]


@pytest.fixture(scope="module")
def views():
    return {
        name: View(rows, IDS) for name, rows in generate_related_views(["image", "text"], noise=1.5).items()
    }


@pytest.fixture(scope="module")
def space(views):
    return Aligner(method="linear").fit(views).space_


def test_report_without_views_shows_the_record_and_no_id(space, tmp_path):
    report = parse_report(write_report(space, tmp_path / "r.html"))
    assert report.headings == ["Held-out recall", "Axes", "What was chosen"]
    assert "item-" not in report.text and 'class="warning"' not in report.text
    held_out = pl.DataFrame(space.record["held_out"]["directions"])
    (bars,), (chance,), (selected,) = (
        find_traces(report, name) for name in ("mean recall", "chance", "chosen")
    )
    assert bars["x"] == pytest.approx(list(held_out["mean_recall"]), rel=1e-4)
    assert np.add(bars["x"], bars["error_x"]["array"]) == pytest.approx(list(held_out["high"]), rel=1e-4)
    assert chance["x"] == pytest.approx(list(held_out["chance"]), rel=1e-4)
    assert selected["x"] == [space.dim]


def test_examples_equal_search_results_with_partners_marked(space, views, tmp_path):
    report = parse_report(write_report(space, tmp_path / "r.html", views=views))
    assert report.headings[3:] == WITH_DATA
    source, target = re.search(r"<h3>(\w+) → (\w+)</h3>", report.text).groups()
    cards = re.findall(r'class="item (\w+)" title="(.*?)"', report.text)[:24]
    assert {kind for kind, _ in cards} == {"query", "hit", "miss"}
    for start in range(0, len(cards), 6):
        (_, query), *result_cards = cards[start : start + 6]
        results = space.search({source: views[source]}, {target: views[target]}, items=query, k=5)
        assert result_cards == [("hit" if item == query else "miss", item) for item in results["item"]]
    (partners, *_), (others, *_) = (find_traces(report, name) for name in ("partners", "other items"))
    assert np.dot(partners["x"], partners["y"]) > np.dot(others["x"], others["y"])


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "kernel"},
        {"method": "ridge", "into": "b"},
        {"method": "linear", "dim": 1},
        {"method": "alignxpert", "alignxpert": {"steps": 3, "dim_range": (2, 6)}},
    ],
)
def test_report_supports_every_method(settings, tmp_path):
    if settings.get("method") == "alignxpert":
        pytest.importorskip("torch")
    views = generate_related_views("ab", items=60)
    space = Aligner(**settings).fit(views).space_
    report = parse_report(write_report(space, tmp_path / "r.html", views=views))
    assert report.headings == ["Held-out recall", "Axes", "What was chosen", *WITH_DATA]
    assert f"<dd>{space.record['method']}</dd>" in report.text


def test_four_views_with_missing_rows(tmp_path):
    views = generate_related_views("abcd")
    views["a"][:50] = views["c"][100:] = np.nan
    space = Aligner(method="linear").fit(views).space_
    report = parse_report(write_report(space, tmp_path / "r.html", views=views))
    assert [len(bars["x"]) for bars in find_traces(report, "mean recall")] == [12, 12]
    assert parse_report(write_report(space, tmp_path / "r.html", views={"a": views["a"]})).headings[3:] == [
        "Joint map",
        "Stress",
    ]


def test_unaligned_space_shows_a_warning(tmp_path):
    space = Aligner(method="linear").fit(generate_related_views("ab", noise=1000)).space_
    assert '"warning">these views do not align' in parse_report(write_report(space, tmp_path / "r.html")).text


def test_the_headline_shows_data_that_scores_at_chance(tmp_path):
    arrays = generate_related_views("abc", items=400)
    space = Aligner(method="linear").fit({name: rows[:200] for name, rows in arrays.items()}).space_
    views = {name: rows[200:] for name, rows in arrays.items()}
    assert parse_report(write_report(space, tmp_path / "r.html", views=views)).warnings == []
    views["c"] = views["c"][::-1]
    for names, subject in (("abc", "“c” in the data"), ("ac", "the data")):
        selected = {name: views[name] for name in names}
        report = parse_report(write_report(space, tmp_path / "r.html", views=selected))
        mean = space.evaluate(selected).row(-1, named=True)
        name = f"mean recall on the data ({mean['chance']:.1f}% by chance)"
        assert report.metrics[name] == f"{mean['mean_recall']:.1f}%"
        (warning,) = report.warnings
        assert warning.startswith(f"recall for {subject} given with this report is no better than chance")


def test_samples_are_stated_with_the_command_that_repeats_them(space, views, monkeypatch, tmp_path):
    assert "sample of" not in parse_report(write_report(space, tmp_path / "r.html", views=views)).text
    for name, value in (("views._MAX_SCORES", 1), ("views._MIN_QUERIES", 50), ("axes._MAX_POINTS", 70)):
        monkeypatch.setattr(f"comodal.report.space.{name}", value)
    report = parse_report(write_report(space, tmp_path / "r.html", views=views, seed=3))
    assert "sample of at most 50 queries" in report.text and "sample of 70 of the 160 items" in report.text
    assert "comodal evaluate --allow-training-items --sample 50 --seed 3" in report.text
    expected = space.evaluate(views, allow_training_items=True, sample=50, seed=3)["mean_recall"][:2]
    assert find_traces(report, "mean recall")[1]["x"] == pytest.approx(list(expected), rel=1e-4)


@pytest.mark.parametrize("max_length", [11, 22])
def test_shortened_names_stay_distinct(max_length):
    prefix = "card_payment_wrong_exchange_"
    names = ["dog", "dog", prefix, f"{prefix}rate", f"{prefix}fee_for_a_cash_withdrawal", "a" * 50, "a" * 51]
    short_names = shorten_names(names, max_length)
    assert short_names[:2] == ["dog", "dog"] and len(set(short_names)) == len(set(names))
    assert short_names[3].endswith("rate") and "fee" in short_names[4]
    assert max(map(len, short_names[:-1])) <= max_length


def test_method_comparison_is_a_radar_chart(monkeypatch, tmp_path):
    monkeypatch.setattr("comodal.fitting.methods.comparison.find_spec", lambda name: None)  # the slow method
    space = Aligner(compare=True).fit(generate_related_views("ab", items=60)).space_
    report = parse_report(write_report(space, tmp_path / "r.html"))
    radar = next(figure["data"] for figure in report.figures if "polar" in figure["layout"])
    rows = space.record["comparison"][:-2]
    assert [trace["name"] for trace in radar] == [row["method"] for row in rows]
    assert [trace["r"][0] for trace in radar] == pytest.approx([row["R@1"] for row in rows], rel=1e-4)


def test_thumbnails_and_texts(cli, space, views, tmp_path):
    (image_directory := tmp_path / "photos").mkdir()
    for item in IDS:
        Image.new("RGB", (30, 20), "red").save(image_directory / f"{item}.jpg", comment="a private remark")
    for name, view in views.items():
        np.savez(tmp_path / f"{name}.npz", ids=IDS, vectors=view.vectors)
    pl.DataFrame({"id": IDS, "text": [f"about <{item}>" for item in IDS]}).write_csv(tmp_path / "texts.csv")
    space.save(model := tmp_path / "space.comodal")
    files = [f"{name}={tmp_path / name}.npz" for name in views]
    command = ["report", model, *files, "--images", image_directory, "--texts", tmp_path / "texts.csv"]
    cli(*command, "-o", page := tmp_path / "r.html")
    text = parse_report(page).text
    thumbnails = re.findall(r'<img src="data:image/jpeg;base64,(.*?)"', text)
    assert (
        len(thumbnails)
        == len(re.findall(r'title="(item-\d+)">\s*<p dir="auto">about &lt;\1&gt;', text))
        == 24
    )
    assert b"private" not in base64.b64decode(thumbnails[0])
    for image in image_directory.iterdir():
        image.write_text("not a picture")
    assert "no thumbnail of" in cli(*command, "-o", page).err


def test_pairs_from_a_table(space, views, tmp_path, caplog):
    renamed = views | {"text": View(views["text"].vectors, [f"other-{item}" for item in IDS])}
    pairs = pl.DataFrame({"image": IDS, "text": renamed["text"].ids})
    report = parse_report(write_report(space, tmp_path / "r.html", views=renamed, pairs=pairs))
    expected = space.evaluate(views, allow_training_items=True)["mean_recall"][:2]
    assert find_traces(report, "mean recall")[1]["x"] == pytest.approx(list(expected), rel=1e-4)
    assert 'class="item hit"' in report.text
    write_report(space, tmp_path / "r.html", views=renamed, pairs=pairs[:100])
    assert len(caplog.messages) == len(set(caplog.messages))


@pytest.mark.parametrize("options", [{"scenes": []}, {"images": "."}, {"views": {"sound": np.ones((3, 8))}}])
def test_invalid_report_arguments_raise(space, options, tmp_path):
    with pytest.raises(ComodalError):
        write_report(space, tmp_path / "r.html", **options)
