"""A card shows the text or the image that its own row was made from."""

import base64
import io

import numpy as np
import polars as pl
import pytest
from PIL import Image
from report_pages import generate_related_views, generate_scenes, parse_cards, parse_report

from comodal import Aligner, ComodalError, ConceptGraph, View, write_report

ITEM_COUNT = 40
IDS = [f"item-{index}" for index in range(ITEM_COUNT)]
TEXTS = [f"about {item_id}" for item_id in IDS]


@pytest.fixture(scope="module")
def arrays():
    return generate_related_views("ab", items=ITEM_COUNT)


@pytest.fixture(scope="module")
def space(arrays):
    return Aligner(method="linear").fit(arrays).space_


def test_from_encode_to_a_report(cli, models, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for index, item_id in enumerate(IDS):
        Image.new("L", (30, 20), 6 * index).save(photos / f"{item_id}.png")
    words = np.random.default_rng(0).choice(["a", "dog", "cat", "runs"], (2 * ITEM_COUNT, 8))
    captions = pl.DataFrame({"id": IDS * 2, "Blurb": [" ".join(row) for row in words]})
    captions.write_csv(table := tmp_path / "captions.csv")
    column = ["--text-column", "Blurb"]
    cli("encode", photos, "--encoder", models.vit, "-o", tmp_path / "b.npz")
    cli("encode", table, *column, "--encoder", models.bert, "-o", tmp_path / "a.npz")
    files = [f"{name}={tmp_path / name}.npz" for name in "ab"]
    cli("fit", *files, "--method", "linear", "-o", model := tmp_path / "space.comodal")
    command = ["report", model, *files, "--texts", table, *column, "-o", page := tmp_path / "r.html"]

    cli(*command)
    cards = parse_cards(parse_report(page))
    assert [bool(card.text) for card in cards] == [card.id in IDS for card in cards]
    assert "Give --images" in parse_report(page).text

    cli(*command, "--images", photos)
    cards = parse_cards(parse_report(page))
    assert len(cards) == 48 and sum(bool(card.thumbnail) for card in cards) == 24
    for card in cards:
        if card.thumbnail:
            brightness = np.mean(Image.open(io.BytesIO(base64.b64decode(card.thumbnail))))
            assert card.id == f"item-{round(brightness / 6)}.png"
        else:
            assert (card.id, card.text) in captions.rows()
    # A caption's card is the one of its id's two captions that `search` matches.
    start = next(index for index in range(0, 48, 6) if cards[index].thumbnail)
    query, *results = cards[start : start + 6]
    search = [
        "search",
        model,
        "--queries",
        files[1],
        "--gallery",
        files[0],
        "--item",
        query.id,
        "-k",
        5,
        "--texts",
        table,
    ]
    cli(*search, "-o", tmp_path / "results.csv")
    assert [card.text for card in results] == pl.read_csv(tmp_path / "results.csv")["text"].to_list()


def test_texts_match_ids_with_a_file_suffix_and_serve_one_view(space, arrays, tmp_path, caplog):
    views = {name: View(rows, [f"{item_id}.jpg" for item_id in IDS]) for name, rows in arrays.items()}
    texts = pl.DataFrame({"id": IDS, "text": TEXTS}).reverse()
    cards = parse_cards(parse_report(write_report(space, tmp_path / "r.html", views=views, texts=texts)))
    assert [f"{card.text}.jpg" == f"about {card.id}" for card in cards if card.text] == [True] * 24
    assert "the texts fit 'a' too, but are shown for 'b'" in caplog.text
    with pytest.raises(ComodalError, match="none is shared"):
        write_report(space, tmp_path / "r.html", views=views, texts={"unknown": "a text"})


def test_texts_of_views_without_ids_pair_by_position(space, arrays, tmp_path):
    texts = pl.DataFrame({"id": range(1, ITEM_COUNT + 1), "text": TEXTS})
    cards = parse_cards(parse_report(write_report(space, tmp_path / "r.html", views=arrays, texts=texts)))
    assert [card.text == f"about item-{card.id}" for card in cards if card.text] == [True] * 24
    Image.new("L", (8, 8)).save(tmp_path / "1.png")
    for previews in ({"texts": texts[:-1]}, {"images": tmp_path}):
        with pytest.raises(ComodalError, match="row indices from 0"):
            write_report(space, tmp_path / "r.html", views=arrays, **previews)


def test_each_view_has_its_own_texts(cli, space, arrays, tmp_path):
    space.save(model := tmp_path / "space.comodal")
    command = ["report", model, "-o", page := tmp_path / "r.html"]
    for name, rows in arrays.items():
        np.savez(tmp_path / f"{name}.npz", ids=IDS, vectors=rows)
        pl.DataFrame({"id": IDS, "text": [name] * ITEM_COUNT}).write_csv(tmp_path / f"{name}.csv")
        command += [f"{name}={tmp_path / name}.npz", "--texts", f"{name}={tmp_path / name}.csv"]
    cli(*command)
    texts = "".join(card.text for card in parse_cards(parse_report(page)))
    assert {texts[:24], texts[24:]} == {"abbbbb" * 4, "baaaaa" * 4}
    assert "once for each of ['a', 'b']" in cli(*command, "--texts", "c=c.csv", fails=True).err


def test_scene_thumbnails_match_by_file_name(tmp_path, caplog):
    labels = ["dog", "cat", "cup", "bus", "kite", "pear"]
    scenes = [*generate_scenes(labels, labels), {"id": "val/7.jpg", "labels": ["bus"], "texts": ["a dog"]}]
    graph = ConceptGraph().update(scenes)
    for file_name, count in (("8.jpg", 0), ("7.jpg", 1)):
        Image.new("L", (8, 8)).save(tmp_path / file_name)
        report = parse_report(write_report(graph, tmp_path / "r.html", scenes=scenes, images=tmp_path))
        assert report.text.count("<img src=") == count
    assert caplog.text.count("no thumbnails") == 1
