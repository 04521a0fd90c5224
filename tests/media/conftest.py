import pytest
from tiny_networks import generate_pixels

from comodal.media.network import Network


@pytest.fixture(autouse=True)
def disable_bfloat16(monkeypatch):
    monkeypatch.setattr(Network, "_supports_bfloat16", lambda _: False)


@pytest.fixture
def photos(tmp_path):
    pillow = pytest.importorskip("PIL.Image", reason="needs the media extra")
    directory = tmp_path / "photos"
    (directory / "trip").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "b.PNG", "c.png", "d.png", "trip/a.png"]):
        pillow.fromarray(generate_pixels(seed)).save(directory / name)
    return directory
