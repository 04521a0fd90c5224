import html

import numpy as np
import plotly.graph_objects as go
import polars as pl
import pytest
from report_pages import MARKUP_STRINGS, generate_related_views, generate_scenes

from comodal import Aligner, ConceptGraph, View, write_report
from comodal.report.page import Collapsible, Section, get_series_color, write_page

WORDS = ["hound", "kitten", "sofa", "mug", "oak", "coach", "kite", "café"]
LABELS = ["dog", "cat", "couch", "cup", "tree", "bus", "toy", "bar"]


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_search_and_click(open_report, tmp_path):
    scenes = (
        generate_scenes(LABELS, WORDS) + [{"labels": ["dog", "couch"], "texts": ["a hound and a sofa"]}] * 60
    )
    page = open_report(write_report(ConceptGraph().update(scenes), tmp_path / "r.html", scenes=scenes))
    listed_labels = page.locator("#labels b")
    assert sorted(listed_labels.all_inner_texts()) == sorted(LABELS)
    for query, label in [("CAFE", "bar"), ("kitt", "cat"), ("tree", "tree")]:
        page.fill("#search", query)
        assert listed_labels.first.inner_text() == page.inner_text("#selected-label") == label
    page.fill("#search", "zebra")
    assert listed_labels.count() == 0 and page.inner_text("#match-count") == "Nothing matches"
    assert page.is_hidden("#selected-label") and page.is_hidden("#network")
    page.fill("#search", "")
    page.click("#labels b:text-is('dog')")
    assert (
        page.locator("#word-bars span").first.inner_text()
        == page.inner_text("#network .word.selected")
        == "hound"
    )
    page.click("#network button.label:text-is('couch')")
    assert page.inner_text("#selected-label") == "couch"
    page.click("#network button.word:text-is('hound')")
    assert page.input_value("#search") == "hound" and page.inner_text("#selected-label") == "dog"
    assert page.locator(".js-plotly-plot").count() == page.locator("figure").count() == 4
    assert {"dog", "hound"} <= set(page.locator("#section-2 .textpoint").all_text_contents())


def test_long_labels_on_a_phone(open_report, tmp_path):
    labels = ["card_arrival", *(f"card_payment_wrong_exchange_{end}" for end in ("rate", "fee")), *LABELS[3:]]
    scenes = generate_scenes(labels, WORDS) + [{"labels": labels[1:3], "texts": ["a kitten and a sofa"]}] * 60
    report = write_report(ConceptGraph().update(scenes), tmp_path / "r.html")
    page = open_report(report, width=390, has_touch=True, is_mobile=True)
    for query in ("card arrival", "Arrival card", "card-arrival", "card_arr"):
        page.fill("#search", query)
        assert page.locator("#labels b").all_text_contents() == ["card_arrival"]
    for word in WORDS:
        page.fill("#search", word)
        assert {word in text for text in page.locator("#labels button").all_text_contents()} == {True}

    page.fill("#search", labels[1])
    page.locator("#network button", has_text=labels[2]).press("Enter")
    assert page.text_content("#selected-label") == page.text_content(":focus") == labels[2]
    page.locator("#network button", has_text="kitten").press("Enter")
    assert page.text_content("#selected-label") == labels[1] and page.text_content(":focus") == "kitten"
    names = page.locator("#labels b, #labels span, #network button, .bar span")
    assert names.evaluate_all("names => names.every(name => name.scrollWidth <= name.clientWidth)")
    assert len(set(page.locator("#section-3 .ytick text").all_text_contents())) == len(labels)
    assert not has_horizontal_overflow(page)

    def get_map_range():
        return page.evaluate("document.querySelector('.plot').layout.xaxis.range")

    full_range = get_map_range()
    page.tap("button:text('Zoom in')")
    zoomed_range = get_map_range()
    assert np.ptp(zoomed_range) == pytest.approx(np.ptp(full_range) / 2)
    plot = page.locator(".plot").first
    plot.scroll_into_view_if_needed()
    y = plot.bounding_box()["y"] + 150
    session = page.context.new_cdp_session(page)
    for event, positions in (("Start", [250]), ("Move", [200]), ("Move", [150]), ("End", [])):
        points = [{"x": x, "y": y} for x in positions]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{event}", "touchPoints": points})
    page.wait_for_function(
        "x => document.querySelector('.plot').layout.xaxis.range[0] > x", arg=zoomed_range[0], timeout=20_000
    )
    page.tap("button:text('Show all')")
    assert get_map_range() == full_range


def test_five_compared_views_on_a_phone(open_report, monkeypatch, tmp_path):
    monkeypatch.setattr("comodal.fitting.methods.comparison.find_spec", lambda name: None)  # the slow method
    views = generate_related_views("abcde", items=40)
    space = Aligner(method="linear", dim=4, compare=True).fit(views).space_
    page = open_report(write_report(space, tmp_path / "r.html"), width=390, has_touch=True, is_mobile=True)
    colors = page.locator(".polar .js-line").evaluate_all("lines => lines.map(line => line.style.stroke)")
    methods = {row["method"] for row in space.record["comparison"]}
    assert len(methods) > 12 and methods <= set(page.locator("td").all_text_contents())
    assert len(colors) == len(set(colors)) == len({method.partition(" into ")[0] for method in methods})
    recalls = space.evaluate().drop_nulls("to")["mean_recall"]
    cells = page.locator(".heatmap-label text").all_text_contents()
    assert sorted(filter(None, cells)) == sorted(f"{recall:.0f}%" for recall in recalls)
    page.click("summary")
    page.wait_for_selector("details .table[data-more]")
    boxes = [header.bounding_box() for header in page.locator("th:text-is('mean recall')").all()]
    assert len(boxes) == 2 and all(box["x"] + box["width"] < 390 for box in boxes)
    for table in page.locator(".table").all():
        hint = table.evaluate("table => getComputedStyle(table, '::before').content")
        assert ("Scroll" in hint) == table.evaluate("table => table.scrollWidth > table.clientWidth + 1")
    assert not has_horizontal_overflow(page)


def test_ticked_fixes_and_merges_download_as_a_table_for_fix(open_report, cli, tmp_path):
    scenes = [*generate_scenes(LABELS, WORDS), {"id": "=wrong", "labels": ["cat"], "texts": ["a hound"]}]
    scenes += [{"id": f"n{n}", "labels": ["mug"], "texts": [f"a mug {n}"]} for n in range(9)]
    pl.DataFrame(scenes).write_ndjson(path := tmp_path / "scenes.jsonl")
    page = open_report(write_report(ConceptGraph().update(scenes), tmp_path / "r.html", scenes=path))
    assert page.is_hidden("#accepted")
    page.locator(".scene", has_text="=wrong").locator(".fix", has_text="replace").first.click()
    page.click(".fix:has-text('merge mug into cup')")
    with page.expect_download() as download:
        page.click("#accepted button")
    download.value.save_as(tmp_path / "fixes.csv")
    cli("fix", path, "--fixes", tmp_path / "fixes.csv", "-o", tmp_path / "fixed.jsonl")
    assert pl.read_ndjson(tmp_path / "fixed.jsonl")["labels"].to_list()[-10:] == [["dog"], *[["cup"]] * 9]


def test_markup_in_labels_is_escaped_on_a_narrow_screen(open_report, tmp_path):
    scenes = generate_scenes(MARKUP_STRINGS, WORDS)
    scenes.append(
        {"id": MARKUP_STRINGS[1], "labels": MARKUP_STRINGS[:2], "texts": ["a kite <>&\"' and a café"]}
    )
    report = write_report(
        ConceptGraph().update(scenes), tmp_path / "r.html", scenes=scenes, title=MARKUP_STRINGS[0]
    )
    page = open_report(report, width=360, color_scheme="dark")
    assert page.title() == page.inner_text("h1") == MARKUP_STRINGS[0]
    assert sorted(page.locator("#labels b").all_text_contents()) == sorted(MARKUP_STRINGS)
    for label in MARKUP_STRINGS:
        page.fill("#search", label)
        assert page.text_content("#selected-label") == page.text_content("#network .label.selected") == label
    ticks = page.locator("#section-3 .ytick text").all_text_contents()
    assert sorted(tick.removesuffix("…") for tick in ticks) == sorted(
        label[:21] if len(label) > 22 else label for label in MARKUP_STRINGS
    )
    for point, label in enumerate(page.evaluate("document.querySelector('.plot').data[1].hovertext")):
        page.evaluate(
            "n => Plotly.Fx.hover(document.querySelector('.plot'), [{curveNumber: 1, pointNumber: n}])", point
        )
        page.wait_for_function(
            "text => document.querySelector('.hovertext .nums')?.textContent === text",
            arg=html.unescape(label),
        )
    assert f"Scene {MARKUP_STRINGS[1]}" in page.inner_text(".scene") and "<>&\"'" in page.inner_text(".scene")
    assert page.locator("main img, main a").count() == 0
    assert not has_horizontal_overflow(page)


def test_markup_in_view_names_and_ids_is_escaped(open_report, tmp_path):
    ids = [f"{MARKUP_STRINGS[n % 4]}{n}" for n in range(160)]
    views = {
        name: View(rows, ids)
        for name, rows in generate_related_views(["<b>a</b>", "<br>&lt;", "</script>"]).items()
    }
    space = Aligner(method="linear").fit(views).space_
    page = open_report(write_report(space, tmp_path / "r.html", views=views), width=360)
    assert page.locator(".js-plotly-plot").count() == page.locator("figure").count() > 10
    assert set(views) <= set(page.locator(".legendtext").all_text_contents())
    assert "<b>a</b> → </script>" in page.locator(".ytick text").all_text_contents()
    assert set(page.locator(".item p span").all_text_contents()) <= set(ids)
    assert page.locator("main img, main a").count() == 0
    assert not has_horizontal_overflow(page)


def test_plotly_figures_follow_the_theme(open_report, tmp_path):
    figure = go.Figure(go.Bar(x=MARKUP_STRINGS[:4], y=np.arange(1.0, 5)), {"title": MARKUP_STRINGS[2]})
    scatter = {"data": [{"y": [1.0, float("nan")], "marker": {"color": get_series_color(1)}}]}
    blocks = [
        figure,
        Collapsible("More", scatter),
        pl.DataFrame({MARKUP_STRINGS[1]: MARKUP_STRINGS[:1], "fraction": [0.25]}),
    ]
    page = open_report(
        write_page(tmp_path / "r.html", "Figures", [Section("One", "Two.", blocks)]), color_scheme="dark"
    )
    assert page.locator("figure").first.locator(".xtick text").all_text_contents() == MARKUP_STRINGS[:4]
    assert page.text_content(".gtitle") == MARKUP_STRINGS[2]
    assert page.locator("th, td").all_text_contents() == [
        MARKUP_STRINGS[1],
        "fraction",
        MARKUP_STRINGS[0],
        "0.250",
    ]

    def get_background_colors():
        script = "element => getComputedStyle(element).backgroundColor"
        return {page.eval_on_selector(selector, script) for selector in ("section", ".main-svg")}

    dark = get_background_colors()
    page.click("#theme")
    page.wait_for_selector("html[data-theme=light][aria-busy=false]")
    assert get_background_colors() == {"rgb(255, 255, 255)"} != dark and len(dark) == 1
    page.click("summary")
    page.wait_for_selector("details .point")
