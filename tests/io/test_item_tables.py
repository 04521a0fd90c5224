"""Pairs, labels and ids: every input form gives one table, which then aligns with the views."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from comodal import ComodalError, View
from comodal.data.class_labels import align_labels
from comodal.data.ids import normalize_ids, to_ids, to_strings
from comodal.data.pairs import pair_views
from comodal.io.inputs import to_labels, to_pairs

VIEWS = {"a": View(np.eye(3), ["p", "q", "r"]), "b": View(np.eye(3), ["x", "y", "z"])}
PAIRS = {"a": ["p", "p", "r"], "b": ["z", "x", "y"]}
LINKS = [(0, 0), (0, 2), (2, 1)]
LABELS = {"id": ["r", "p", "q"], "label": ["cow", "dog", "cat"]}


@pytest.fixture
def to_source(tmp_path):
    """Write a string to a file and return its path, and return any other value unchanged."""

    def convert(data):
        if not isinstance(data, str):
            return data
        (tmp_path / "table.csv").write_text(data)
        return tmp_path / "table.csv"

    return convert


def list_links(pairing):
    return list(zip(*pairing.find_links("a", "b"), strict=True))


@pytest.mark.parametrize(
    "data",
    [
        pl.DataFrame(PAIRS),
        pl.LazyFrame(PAIRS),
        pd.DataFrame(PAIRS),
        pd.DataFrame(PAIRS).set_index("a"),
        pd.DataFrame({"left": PAIRS["b"], "right": PAIRS["a"]}, pd.Index([5, 3, 1], name="pair")),
        {"p": ["z", "x"], "r": "y"},
        [("p", "z"), ("p", "x", 1), ("r", "y"), ("q", "y", 0)],
        np.array([PAIRS["a"], PAIRS["b"]]).T,
        "b,a\nz,p\nx,p\ny,r\n",
        "p z\np x\nr y\n",
        "p;z;0,5\np;x;1\nr;y;2\n",
        ",left,right,match\n0,p,z,true\n1,p,x,true\n2,r,y,true\n3,q,y,false\n",
    ],
)
def test_every_form_of_pairs_gives_the_same_links(to_source, data):
    pairs = to_pairs(to_source(data), VIEWS)
    assert list_links(pair_views(VIEWS, pairs)) == LINKS
    assert to_pairs(pairs, VIEWS).equals(pairs)


@pytest.mark.parametrize("data", ["a;b;weight\np;z;0,5\nr;y;2\n", [("p", "z", "0,5"), ("r", "y", "2")]])
def test_weights_are_parsed_alike_in_files_and_in_memory(to_source, data):
    pairing = pair_views(VIEWS, to_pairs(to_source(data), VIEWS))
    assert pairing.members["a"].weights.tolist() == [0.5, 2]
    assert pairing.unmatched == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "as a table"),
        ([("p",)], "as a table"),
        ([("p", "z", -1)], "pair 1 has the weight"),
        ([("p", "z", "high")], "row 0, column 'weight': 'high' is not a number"),
        ([("p", "z", 0)], "every pair has the weight 0"),
        ([("p", "w")], "such as 'w'"),
        ("a,b\n", "no rows"),
    ],
)
def test_invalid_pairs_are_rejected(to_source, data, message):
    with pytest.raises(ComodalError, match=message):
        pair_views(VIEWS, to_pairs(to_source(data), VIEWS))


def test_pairing_by_id_equals_a_literal_loop():
    left_ids, right_ids = np.random.default_rng(0).integers(12, size=(2, 20))
    pairing = pair_views({"a": View(np.eye(20), left_ids), "b": View(np.eye(20), right_ids)})
    expected = [(i, j) for i in range(20) for j in range(20) if left_ids[i] == right_ids[j]]
    assert list_links(pairing) == expected
    assert pairing.unmatched["a"] == len(set(left_ids) - set(right_ids))


@pytest.mark.parametrize("kind", ["label", "group"])
@pytest.mark.parametrize(
    "data",
    [
        pl.DataFrame(LABELS),
        pl.LazyFrame(LABELS),
        pd.DataFrame(LABELS),
        pd.DataFrame(LABELS).set_index("id").rename_axis("photo"),
        pd.Series(LABELS["label"], LABELS["id"]),
        pd.Series(["dog", "cat", "cow"]),
        pl.Series(["dog", "cat", "cow"]),
        np.array(["dog", "cat", "cow"]),
        [" dog", "cat\xa0", "cow"],
        {"r.jpg": "cow", "p.jpg": "dog", "q.jpg": "cat"},
        "id;animal\nr;cow\np;dog\nq;cat\n",
        "r,cow\np,dog\nq,cat\ns,cow\n",
    ],
)
def test_every_form_of_labels_aligns_alike(to_source, data, kind):
    labels = to_labels(to_source(data), kind=kind)
    assert align_labels(labels, VIEWS["a"].ids, 3, VIEWS["a"]).to_list() == ["dog", "cat", "cow"]
    assert to_labels(labels, kind=kind).equals(labels)


@pytest.mark.parametrize("build", [pd.DataFrame, pl.DataFrame, lambda table: pl.DataFrame(table).write_csv()])
def test_column_options_apply_to_files_and_frames(to_source, build):
    table = {"id": [0, 1], "sku": ["q", "p"], "label": ["x", "y"], "size": [7.0, 8.0]}
    options = {"id_column": "sku", "label_column": "size"}
    labels = to_labels(to_source(build(table)), **options)
    assert labels.cast({"label": pl.Float64}).rows() == [("q", 7), ("p", 8)]
    assert to_labels(labels, **options).equals(labels)
    with pytest.raises(ComodalError, match="unknown label column 'colour'"):
        to_labels(to_source(build(table)), label_column="colour")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["dog"], "3 items, but there are 1 labels"),
        ([["dog"], ["cat"], ["cow"]], "has lists"),
        ({"s": "dog"}, "no item has a label"),
        (pl.DataFrame({"id": ["p", "p"], "label": ["dog", "cat"]}), "'p' has more than one label"),
        (3, "give a table"),
    ],
)
def test_invalid_labels_are_rejected(data, message):
    with pytest.raises(ComodalError, match=message):
        align_labels(to_labels(data), VIEWS["a"].ids, 3, VIEWS["a"])


def test_values_convert_to_strings():
    assert to_strings(pl.Series([7.0, 0.5, float("nan"), None])).to_list() == ["7", "0.5", None, None]
    assert to_strings(pl.Series([" 007 ", " "])).to_list() == ["007", None]
    assert to_ids(np.array([7.0, 8.0]), "v").to_list() == ["7", "8"]
    with pytest.raises(ComodalError, match="v, row 1 has no id"):
        to_ids(["a", None], "v")


@pytest.mark.parametrize(
    ("ids", "known_ids", "expected"),
    [
        (["photos/7.jpg", "C:\\x\\8.JPG"], ["7", "8.jpg"], ["7", "8.jpg"]),
        (["a/7.jpg", "8.png"], ["b/7.jpg", "8.jpg"], ["a/7.jpg", "8.png"]),
        (["7.jpg"], ["a/7.jpg", "b/7.jpg"], ["7.jpg"]),
        (["dog", "cat", "amazon.com"], ["dog", "cat", "amazon"], ["dog", "cat", "amazon.com"]),
        (["dog", "cafe\u0301"], ["dog", "caf\xe9"], ["dog", "caf\xe9"]),
    ],
)
def test_only_unambiguous_file_names_match(ids, known_ids, expected):
    assert normalize_ids(pl.Series(ids), pl.Series(known_ids)).to_list() == expected
