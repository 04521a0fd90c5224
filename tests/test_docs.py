"""The manual's examples run, its links resolve, and its reference page is current.

Each page's `python` and `bash` blocks run in order, in a copy of the demo's directory.
Examples that need other files are fenced as `py` and `sh`.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from urllib.parse import unquote

import polars as pl
import pytest
import yaml

import comodal

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md")})
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PHOTO_EXAMPLE = ROOT / "examples" / "search_your_photos.py"


def get_relative_path(path):
    return str(path.relative_to(ROOT))


def find_code_blocks(page):
    """Return each runnable block's language, first line and code."""
    text = page.read_text("utf-8")
    return [
        (match[2], text.count("\n", 0, match.start(3)), re.sub(f"(?m)^{match[1]}", "", match[3]))
        for match in FENCED.finditer(text)
        if match[2] in ("python", "bash")
    ]


def run_subprocess(*command):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    process = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_shell(code, cli):
    """Plain comodal commands run in this process, which saves their imports."""
    lines = code.replace("\\\n", "").splitlines()
    commands = [words for line in lines if (words := shlex.split(line, comments=True))]
    if re.search(r"[|&;<>$*?`{~]", code) or any(words[0] != "comodal" for words in commands):
        run_subprocess("bash", "-euo", "pipefail", "-c", code)
    else:
        for words in commands:
            cli(*words[1:])


@pytest.mark.parametrize("page", [page for page in MANUAL if find_code_blocks(page)], ids=get_relative_path)
def test_a_pages_examples_run(page, demo_directory, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(demo_directory, tmp_path / "demo"))
    variables = {"__name__": "example"}
    for language, line, code in find_code_blocks(page):
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), variables)
        else:
            run_shell(code, cli)


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text("utf-8")))
    for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', prose):
        if not re.match(r"\w+:", link):
            file, _, anchor = unquote(link).partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            assert not anchor or anchor in list_anchors(target), link


@pytest.mark.parametrize(
    "script", sorted({*(ROOT / "examples").glob("*.py")} - {PHOTO_EXAMPLE}), ids=get_relative_path
)
def test_an_example_runs(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_subprocess(sys.executable, script).strip()


def test_the_photo_example_runs(data, fetch_model, tmp_path, monkeypatch):
    from comodal.api.encode import DEFAULT_ENCODERS

    fetch_model(DEFAULT_ENCODERS["image"])
    fetch_model(DEFAULT_ENCODERS["text"])
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    photos = [
        Path(shutil.copy(photo, "photos")).name for photo in sorted(data.glob("media/flickr8k/images/*"))[:40]
    ]
    captions = pl.read_csv(data / "media/flickr8k/captions.csv")
    captions.filter(pl.col("image").is_in(photos)).write_csv("captions.csv")
    stdout = run_subprocess(sys.executable, PHOTO_EXAMPLE, "photos", "captions.csv", "a dog on grass")
    assert any(photo in stdout for photo in photos)


def test_the_reference_is_current():
    generate_reference = runpy.run_path(ROOT / "docs" / "generate_reference.py")["generate_reference"]
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == generate_reference(), "run `make docs`"


def test_every_file_names_the_same_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))
    assert project["version"] == citation["version"] == comodal.__version__
