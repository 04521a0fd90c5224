"""`encode` and `detect` give the CPU's results on a GPU."""

import numpy as np
import pytest

import comodal
from comodal.media.network import Network

torch = pytest.importorskip("torch", reason="needs the media extra")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def inputs(photos, tmp_path):
    soundfile = pytest.importorskip("soundfile", reason="needs the media extra")
    sounds = [tmp_path / f"{length}.wav" for length in (4000, 9000)]
    for path in sounds:
        soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, int(path.stem)), 16_000)
    return {"vit": photos, "clip": photos, "bert": ["a dog runs", "a cat"], "wav2vec2": sounds}


@pytest.mark.parametrize(("uses_bfloat16", "min_cosine"), [(False, 0.99999), (True, 0.999)])
@pytest.mark.parametrize("name", ["vit", "clip", "bert", "wav2vec2"])
def test_encode(name, uses_bfloat16, min_cosine, models, inputs, monkeypatch):
    expected = comodal.encode(inputs[name], encoder=getattr(models, name))
    monkeypatch.setattr(Network, "_supports_bfloat16", lambda _: uses_bfloat16)
    actual = comodal.encode(inputs[name], encoder=getattr(models, name), device="cuda")
    assert actual.encoder == expected.encoder
    left, right = (torch.tensor(view.vectors) for view in (actual, expected))
    assert torch.cosine_similarity(left, right).min() > min_cosine


def test_detect(models, photos):
    expected, actual = (
        comodal.detect(photos, detector=models.yolos, threshold=0.01, device=name) for name in ("cpu", "cuda")
    )
    assert actual["labels"].to_list() == expected["labels"].to_list()
    np.testing.assert_allclose(actual["scores"].explode(), expected["scores"].explode(), atol=1e-3)
