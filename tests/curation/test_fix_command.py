"""Which rows of a fixes file `fix` applies, and what it refuses."""

import polars as pl
import pytest
from scene_formats import write_rows

import comodal

HEADER = ("id", "action", "label", "new_label", "score", "evidence", "text", "accept")
SCENES = [
    ("007", "cat", "Łukasz's café"),
    ("7", "cat", "seven"),
    ("1234567890123456789", "dog|01", "=1+1"),
    ("1234567890123456790", "dog", "another tweet"),
]


@pytest.fixture
def run_fix(cli, tmp_path):
    """A function that runs `fix` on rows or on a file, and returns the label cells, or the error."""
    scenes = write_rows(tmp_path / "scenes.csv", [("id", "labels", "text"), *SCENES])
    output = tmp_path / "fixed.csv"

    def run(fixes, *options, fails=False):
        path = write_rows(tmp_path / "fixes.csv", [HEADER, *fixes]) if isinstance(fixes, list) else fixes
        result = cli("fix", scenes, "--fixes", path, "-o", output, *options, fails=fails)
        assert output.exists() != fails
        return result.err if fails else pl.read_csv(output, infer_schema=False)["labels"].to_list()

    return run


def build_row(scene_id, action, label, new_label="", score="", text="", accept="yes"):
    return scene_id, action, label, new_label, score, "", text, accept


@pytest.mark.parametrize(
    ("options", "expected"), [([], ["cat|dog", "cat"]), (["--min-score", "0.5"], ["cat|dog", "dog"])]
)
def test_marks_and_scores_select_rows_and_no_overrides_a_score(run_fix, options, expected):
    rows = [
        build_row("007", "add", "dog", score=0.1, accept="X"),
        build_row("007", "remove", "cat", score=0.9, accept="No"),
        build_row("7", "replace", "cat", "dog", score=0.5, accept=""),
        build_row("7", "add", "01", score=0.4, accept=""),
    ]
    assert run_fix(rows, *options)[:2] == expected


@pytest.mark.parametrize(("accept", "expected"), [("", "01"), ("yes", "dog"), ("no", "01")])
def test_a_mark_or_the_best_score_chooses_among_alternatives(run_fix, accept, expected):
    rows = [
        build_row("7", "replace", "cat", "dog", score=0.3, accept=accept),
        build_row("7", "replace", "cat", "01", score=0.6, accept=""),
    ]
    assert run_fix(rows, "--min-score", "0.1")[1] == expected


def test_a_csv_file_that_went_through_excel(run_fix, tmp_path):
    lines = [
        "Text;ID;Action;Label;New label;Score;Accept",
        "'=1+1;1,23457E+18;remove;1;;0,9;",
        "?ukasz's café;7;replace;cat;Dog;0,2;WAHR",
        ";7;;cat;bird;;1",
    ]
    (tmp_path / "excel.csv").write_text("\r\n".join(lines), "cp1252")
    assert run_fix(tmp_path / "excel.csv", "--min-score", "0.8") == ["dog", "bird", "dog", "dog"]


def test_a_workbook_with_numbers_booleans_and_misread_text(run_fix, tmp_path):
    rows = [
        (7, "add", "dog", "01", "Łukasz's café".encode().decode("latin-1"), True),
        (7, "remove", "cat", None, "seven", False),
    ]
    pl.DataFrame(rows, ["id", "action", "label", "new_label", "text", "accept"], orient="row").write_excel(
        tmp_path / "fixes.xlsx"
    )
    assert run_fix(tmp_path / "fixes.xlsx")[:2] == ["cat|01", "cat"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([build_row("8", "remove", "cat")], "line 2: no scene has the id '8'"),
        ([build_row("1234567890123456788", "remove", "01")], "no scene has the id"),
        ([build_row("7", "remove", "cat", text="eight")], "has another text"),
        ([build_row("7", "remove", "dog")], "does not have 'dog'"),
        ([build_row("7", "add", "cat")], "already has 'cat'"),
        ([build_row("07", "remove", "cat")], "may be '007'"),
        ([build_row("7", "remove", "cat"), build_row("7", "replace", "cat", "dog")], "line 3 contradicts"),
        (
            [build_row(SCENES[2][0], "remove", "dog"), build_row(SCENES[2][0], "replace", "01", "dog")],
            "contradicts",
        ),
        ([build_row("7", "replace", "cat")], "needs a new_label"),
        ([build_row("7", "delete", "cat")], "the action is 'delete'"),
        ([build_row("", "remove", "cat")], "has no id"),
        ([build_row("", "rename", "cta", "dog")], "unknown label 'cta'"),
        ([build_row("7", "remove", "cat", accept="maybe")], "is unclear"),
        ([build_row("7", "remove", "cat", accept="")], "no fix is accepted"),
    ],
)
def test_stale_contradictory_and_malformed_fixes_are_refused(run_fix, rows, message):
    assert message in run_fix(rows, fails=True)


def test_renaming_merges_swaps_and_follows_the_fixes(run_fix):
    rows = [build_row("", "merge", "01", "cat"), build_row("7", "add", "dog")]
    assert run_fix(rows, "--rename", "cat=dog", "--rename", "dog=cat") == ["dog", "dog|cat", "cat", "cat"]


def test_a_file_of_labels_is_fixed_without_the_file_of_texts(tmp_path):
    labels = write_rows(tmp_path / "labels.csv", [("id", "label"), ("007", "cat"), ("008", "dog")])
    fixes = write_rows(
        tmp_path / "fixes.csv", [HEADER, build_row("7", "replace", "cat", "dog", text="a dog")]
    )
    comodal.fix(labels, fixes, tmp_path / "fixed.csv")
    assert (tmp_path / "fixed.csv").read_text() == "id,label\n007,dog\n008,dog\n"


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_the_input_is_never_replaced(cli, tmp_path, link):
    scenes = write_rows(tmp_path / "scenes.csv", [("id", "labels", "text"), *SCENES])
    content, output = scenes.read_bytes(), tmp_path / "link.csv"
    getattr(output, link)(scenes)
    for paths in ([scenes, "-o", output], [tmp_path, "-o", scenes]):
        assert "input" in cli("fix", *paths, "--rename", "cat=dog", "--force", fails=True).err
    assert scenes.read_bytes() == content


def test_several_files_without_ids_are_fixed_together_or_one_at_a_time(cli, tmp_path):
    train = write_rows(tmp_path / "train.csv", [("label", "text"), ("a", "one"), ("b", "two")])
    test = write_rows(tmp_path / "test.csv", [("label", "text"), ("a", "three"), ("a", "four")])
    rows = [
        (*build_row(1, "replace", "b", "a", text="two"), "train.csv"),
        (*build_row(3, "replace", "a", "b", text="four"), "test.csv"),
    ]
    fixes = write_rows(tmp_path / "fixes.csv", [(*HEADER, "file"), *rows])
    result = cli("fix", train, test, "--fixes", fixes, "-o", tmp_path / "fixed")
    assert result.out.splitlines()[1].split() == ["replace", "b", "a", "1", "1"]
    comodal.fix(test, fixes, tmp_path / "alone.csv")
    for name, labels in (("fixed/train.csv", "aa"), ("fixed/test.csv", "ab"), ("alone.csv", "ab")):
        assert pl.read_csv(tmp_path / name)["label"].to_list() == list(labels)
    assert (
        "is an input" in cli("fix", train, test, "--fixes", fixes, "-o", tmp_path, "--force", fails=True).err
    )
