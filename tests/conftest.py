import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from tiny_networks import save_tiny_networks

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The directory of real data sets."""
    directory = os.environ.get("COMODAL_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("needs the real data sets: set COMODAL_DATA")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def fetch_model():
    """A function that downloads a pretrained model. A download error skips the test, but fails it in CI."""
    from comodal.errors import ComodalError
    from comodal.media.hub import locate_model

    def fetch(name):
        try:
            return locate_model(name)
        except ComodalError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"needs the model hub: {error}")

    return fetch


@pytest.fixture
def cli(capsys):
    """A function that runs a command in-process. It must succeed, or with `fails=True` print an error."""
    from comodal.cli.main import run_command

    def invoke(*arguments, fails=False):
        capsys.readouterr()
        status = run_command([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert (status != 0) == fails, err
        if fails:
            assert err.splitlines()[-1].startswith("error: "), err
        return SimpleNamespace(status=status, out=out, err=err)

    return invoke


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    """The directory that `comodal demo` writes. Copy it before writing there."""
    from comodal.experiments.demo import run_demo

    directory = tmp_path_factory.mktemp("demo")
    run_demo(directory)
    return directory


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return save_tiny_networks(tmp_path_factory.mktemp("models"))
