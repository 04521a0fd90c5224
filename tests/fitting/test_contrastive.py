"""The contrastive method: its loss, its batches, its gain on nonlinear views, and its saved heads."""

import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from planted import measure_recall

import comodal
from comodal.fitting.methods.linear import select_linear
from comodal.fitting.options import FitOptions
from comodal.fitting.pipeline import to_fit_inputs
from comodal.fitting.preparation import build_training_set
from comodal.spaces.projection import ProjectionPart

torch = pytest.importorskip("torch", reason="needs the torch extra")
contrastive_heads = pytest.importorskip("comodal.fitting.methods.contrastive_heads")

SETTINGS = {"method": "contrastive", "validation": 0.2}


def make_nonlinear_views(item_count, seed):
    """Return views in which half of the columns depend on the others' magnitudes only."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(item_count, 6))
    rectified = np.hstack([latent[:, :2], 1.7 * np.abs(latent[:, 2:])])
    return {"a": latent, "b": rectified + 0.2 * rng.normal(size=latent.shape)}


TRAIN, TEST = make_nonlinear_views(800, 0), make_nonlinear_views(300, 1)


@pytest.fixture(scope="module")
def space():
    return comodal.fit(TRAIN, **SETTINGS)


def test_the_loss_equals_two_cross_entropies():
    left, right = torch.nn.functional.normalize(torch.sin(torch.arange(60.0) ** 2).reshape(2, 6, 5), dim=2)
    logits, targets, weights = left @ right.T / 0.04, torch.arange(6), torch.linspace(0, 1, 6)
    losses = [torch.nn.functional.cross_entropy(x, targets, reduction="none") for x in (logits, logits.T)]
    assert contrastive_heads.compute_info_nce(left, right, weights) == pytest.approx(weights @ sum(losses))


def test_heads_beat_the_linear_space_on_nonlinear_views(space):
    assert space.record["chosen"]["contrastive share"] > 0
    assert measure_recall(space, TEST) > measure_recall(comodal.fit(TRAIN, method="linear"), TEST) + 10


def test_names_and_orders_do_not_change_the_heads(space):
    renamed = comodal.fit({"y": TRAIN["b"][::-1, ::-1], "z": TRAIN["a"][::-1, ::-1]}, **SETTINGS)
    expected = space.transform("a", TEST["a"])
    np.testing.assert_allclose(renamed.transform("z", TEST["a"][:, ::-1]), expected, atol=0.02)


def test_saved_heads_run_without_torch(space, tmp_path):
    space.save(tmp_path / "space.comodal")
    np.save(tmp_path / "a.npy", TEST["a"])
    code = (
        "import sys, comodal; comodal.load('space.comodal').transform_to_file('a', 'a.npy', 'out.npy');"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), space.transform("a", TEST["a"]), atol=1e-6)


def test_exported_heads_equal_transform(space, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no Python 3.15 build")
    space.export(tmp_path)
    rows = TEST["a"].astype(np.float32)
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"rows": rows})
    expected, head_dim = space.transform("a", rows), space.projections["a"].parts[-1].weights.shape[1]
    np.testing.assert_allclose(vectors[:, -head_dim:], expected[:, -head_dim:], atol=1e-6)
    # The kernel part's whitening amplifies float32 rounding.
    np.testing.assert_allclose(vectors, expected, atol=1e-4)


@pytest.mark.parametrize("dim", [6, 120])
def test_the_requested_dimension_is_used(dim, monkeypatch):
    # At 6 dimensions the kernel beats the heads, which would then go untested.
    monkeypatch.setattr("comodal.fitting.methods.contrastive.select_auto", select_linear)
    space = comodal.fit(TRAIN, dim=dim, **SETTINGS)
    assert space.dim == dim and space.record["chosen"]["contrastive share"] > 0


@pytest.mark.parametrize("buffer_values", [200, 10_000])
def test_an_epoch_pairs_each_item_once_for_any_buffer_size(buffer_values, monkeypatch):
    monkeypatch.setattr(contrastive_heads, "_MAX_BUFFER_VALUES", buffer_values)
    ids = np.arange(120)
    values = np.random.default_rng(0).normal(size=(120, 1))
    copies = np.repeat(values, 2, axis=0) + np.tile([[0], [1e-3]], (120, 1))
    views = {"a": comodal.View(values, ids), "b": comodal.View(copies, np.repeat(ids, 2))}
    training_set = build_training_set(to_fit_inputs(views, None, None), FitOptions())
    input_maps = dict.fromkeys(views, ProjectionPart(np.eye(1), np.zeros(1), length=None))
    stream = contrastive_heads._stream_batches(training_set, ids, input_maps, 10, np.random.default_rng(0))
    epoch = list(islice(stream, 12))
    left, right = (np.concatenate([batch.rows[view].values for batch in epoch]) for view in views)
    assert len(np.unique(left)) == 120
    np.testing.assert_allclose(left, right, atol=2e-3)


@pytest.mark.parametrize("step_count", [4, 40])
def test_scheduled_adam_equals_torch_adamw_with_one_cycle(step_count):
    from comodal.fitting.methods.adam import Adam, compute_rate_factor

    actual, expected = (torch.arange(6.0).requires_grad_() for _ in range(2))
    optimizer = Adam(actual, 0.1, 0.5, is_decoupled=True)
    reference = torch.optim.AdamW([expected], 0.1, weight_decay=0.5)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        reference, 0.1, step_count, pct_start=0.1, cycle_momentum=False
    )
    for step in range(step_count):
        reference.zero_grad()
        (actual.sin() + expected.sin()).sum().backward()
        optimizer.apply_gradient(compute_rate_factor(step, step_count, 0.1))
        reference.step()
        schedule.step()
    torch.testing.assert_close(actual, expected)
