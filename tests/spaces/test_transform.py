import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from synthetic_spaces import (
    DIM,
    build_centroids,
    build_projection_variants,
    build_random_space,
    sample_normal,
)

from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.spaces.serialization import compute_fingerprint
from comodal.spaces.space import Space
from comodal.storage import ModelFile


@pytest.fixture
def space():
    projections = build_projection_variants()
    return Space(
        projections,
        {
            "method": "auto",
            "items": 40,
            "chosen": {"dim": DIM},
            "sources": [{"name": "x.npy", "digest": "0"}],
        },
        reference_centroids={
            name: build_centroids(index) for index, name in enumerate(projections) if name != "identity"
        },
        columns={"linear": tuple("abcdefghi")},
        encoders={"power": {"model": "small", "fingerprint": "1"}},
        items={"identity": View(sample_normal(3, DIM), ["x", "y", "z"])},
        state={"sums/0": np.arange(3.0)},
    )


def sample_view_rows(space, view, count=20):
    scaler = space.projections[view].scaler
    return (scaler.centre + sample_normal(count, len(scaler.centre)) / scaler.scale).astype(np.float32)


def test_space_round_trips_through_file_and_pickle(space, tmp_path):
    space.save(tmp_path / "space")
    for copy in (Space.load(tmp_path / "space"), pickle.loads(pickle.dumps(Space.load(tmp_path / "space")))):
        assert (copy.info(), repr(copy)) == (space.info(), repr(space))
        assert (copy.columns, copy.encoders, copy.record) == (space.columns, space.encoders, space.record)
        assert compute_fingerprint(copy) == compute_fingerprint(space)
        assert copy.items["identity"].ids.to_list() == ["x", "y", "z"]
        assert copy.state["sums/0"].tolist() == [0, 1, 2]
        for view in space.views:
            rows = sample_view_rows(space, view)
            np.testing.assert_array_equal(copy.transform(view, rows), space.transform(view, rows))
    assert space.info()["view power"] == "9 columns, from small"


def test_state_and_items_load_lazily(space, tmp_path, monkeypatch):
    space.save(tmp_path / "space")
    read_keys, original = [], ModelFile.__getitem__
    monkeypatch.setattr(
        ModelFile, "__getitem__", lambda file, name: read_keys.append(name) or original(file, name)
    )
    loaded = Space.load(tmp_path / "space")
    assert not [name for name in read_keys if "sums" in name or "items" in name]
    assert len(loaded.state["sums/0"]) == 3
    assert read_keys[-1] == "sums/0"


def test_transform_and_search_import_no_fitting_library(tmp_path):
    build_random_space().save(tmp_path / "space")
    code = """if True:
        import sys, numpy, comodal
        space = comodal.load(sys.argv[1])
        space.transform("a", numpy.ones((2, 9)))
        assert "polars" not in sys.modules
        space.search({"a": numpy.ones(9)}, {"b": numpy.eye(12)})
        assert not {"sklearn", "torch", "scipy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "space"], check=True)


def test_transform_equals_reference_formula():
    projection = build_projection_variants()["power"]
    rows = sample_normal(5, 9).astype(float)
    rows[0, 0] = 0
    powered = np.sign(rows) * np.abs(rows) ** 0.7
    scaled = (
        powered / np.linalg.norm(powered, axis=1)[:, None] - projection.scaler.centre
    ) * projection.scaler.scale
    mapped = scaled @ projection.parts[0].weights + projection.parts[0].bias
    for dtype in (np.float32, np.float64):
        vectors = Space({"v": projection}, {"method": "linear"}).transform("v", rows.astype(dtype))
        np.testing.assert_allclose(vectors, mapped / np.linalg.norm(mapped, axis=1)[:, None], atol=1e-6)


def test_all_array_types_give_equal_float32_vectors(space, monkeypatch):
    import torch

    monkeypatch.setattr("comodal.spaces.projected_view.BLOCK_VALUES", 60)
    for view in space.views:
        rows = sample_view_rows(space, view)
        expected = space.transform(view, rows)
        results = [
            space.transform(view, sparse.csr_array(rows)),
            space.transform(view, torch.from_numpy(rows)),
            space.transform(view, rows, device="torch"),
            np.concatenate(list(space.transform_blocks(view, rows))),
            *(
                np.array([space.transform(view, convert(row)) for row in rows])
                for convert in (np.asarray, list, torch.tensor)
            ),
            np.concatenate([space.transform(view, row[None]) for row in rows]),
        ]
        for result in results:
            assert result.dtype == np.float32
            np.testing.assert_allclose(result, expected, atol=1e-5)
    assert space.transform("linear", np.empty((0, 9))).shape == (0, DIM)


def test_named_columns_are_reordered(space):
    frame = pd.DataFrame(sample_normal(4, 9), columns=list("abcdefghi"))
    expected = space.transform("linear", frame.to_numpy())
    shuffled = frame[list("ihgabcdef")]
    np.testing.assert_allclose(space.transform("linear", shuffled), expected, atol=1e-6)
    np.testing.assert_allclose(space.transform("linear", shuffled.iloc[2]), expected[2], atol=1e-6)
    with pytest.raises(ComodalError, match="no column 'c'"):
        space.transform("linear", frame.rename(columns={"c": "z"}))


def test_a_missing_row_stays_missing(space):
    rows = sample_normal(3, 9)
    rows[1] = np.nan
    for role in (None, "query", "gallery"):
        vectors = space.transform("power", rows, role=role, for_view=role and "linear")
        assert np.isnan(vectors).sum(axis=1).tolist() == [0, vectors.shape[1], 0]
    assert np.isnan(space.transform("power", rows[1])).all()


@pytest.mark.parametrize(
    ("view", "data", "options", "message"),
    [
        ("liner", np.ones(9), {}, "unknown view 'liner'"),
        ("linear", np.ones(8), {}, "8 columns, but 'linear' has 9"),
        ("linear", np.ones((2, DIM)), {}, "did you mean the view 'identity'"),
        ("linear", np.array([[1] * 9, [np.inf] + [1] * 8]), {}, "row 1 has NaN or infinity"),
        ("linear", np.array([np.nan] + [1] * 8), {}, "row 0 has NaN"),
        ("linear", np.full(9, 1e300), {}, "row 0 has values far too large"),
        ("linear", np.full(9, 1e25), {}, "row 0 has values far too large"),
        ("linear", None, {}, "carries no 'linear' items"),
        ("power", View(np.ones((1, 9)), encoder={"model": "big", "fingerprint": "2"}), {}, "encoder big"),
        ("linear", np.ones(9), {"role": "index"}, "unknown role"),
        ("linear", np.ones(9), {"role": "gallery"}, "--for power"),
        ("linear", np.ones(9), {"for_view": "power"}, "requires a role"),
        ("linear", np.ones(9), {"device": "tpu"}, "unknown device"),
    ],
)
def test_invalid_transform_arguments_raise(space, view, data, options, message):
    with pytest.raises(ComodalError, match=message):
        space.transform(view, data, **options)


@pytest.mark.parametrize("role", [None, "query", "gallery"])
def test_onnx_equals_transform(space, tmp_path, role):
    import onnx

    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no Python 3.15 build")

    options = {"role": role, "for_view": role and "linear"}
    paths = space.export(tmp_path, **options)
    assert sorted(paths) == sorted(tmp_path.iterdir())
    for view, path in zip(space.views, paths, strict=True):
        onnx.checker.check_model(path, full_check=True)
        rows = sample_view_rows(space, view)
        rows[0], rows[1], rows[2, 0] = 0, np.nan, 0
        if space.projections[view].scaler.normalize:
            rows[3] *= 1e30
        (vectors,) = onnxruntime.InferenceSession(path).run(["vectors"], {"rows": rows})
        np.testing.assert_allclose(vectors, space.transform(view, rows, **options), atol=1e-5)
