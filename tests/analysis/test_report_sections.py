import polars as pl
import pytest
from report_pages import find_traces, parse_report

import comodal


def test_the_report_shows_the_axes_of_explain(study, tmp_path):
    report = parse_report(comodal.write_report(study.space, tmp_path / "r.html"))
    axes = comodal.explain(study.space).unique("axis").sort("axis").filter(pl.col("p_value") < 0.05)
    (bars,) = find_traces(report, "p &lt; 0.05")
    assert bars["y"] == pytest.approx(axes["correlation"].to_list())
    assert "lipid0" in report.text


def test_a_column_of_labels_colours_the_joint_map(study, tmp_path, cli):
    study.space.save(tmp_path / "study.comodal")
    gene = study.test["gene"]
    gene.write_csv(tmp_path / "gene.csv")
    labels = gene.select("id", age="gene1", level=pl.when(pl.col("gene0") > 50).then(pl.lit("high")))
    labels.reverse().write_csv(tmp_path / "labels.csv")
    command = ["report", tmp_path / "study.comodal", f"gene={tmp_path}/gene.csv", "-o", tmp_path / "r.html"]
    cli(*command, "--labels", tmp_path / "labels.csv", "--label-column", "level")
    (points,) = find_traces(parse_report(tmp_path / "r.html"), "high")
    assert points["hovertext"] == [f"{item}: high" for item in labels.filter(level="high")["id"]]
    cli(*command, "--labels", tmp_path / "labels.csv", "--label-column", "age")
    (points,) = find_traces(parse_report(tmp_path / "r.html"), "")
    assert points["marker"]["color"] == pytest.approx(labels["age"].to_list(), rel=1e-4)
