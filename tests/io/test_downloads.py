"""Downloads, from a server on the loopback interface."""

import hashlib
import io
import shlex
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from scene_formats import write_coco, write_open_images

import comodal
from comodal.io import downloads

SCENES = [{"id": str(n), "labels": ["dog", "cat"], "texts": ["A dog and a cat"]} for n in range(3)]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves small files at the official paths. The data sets point at it, with those files' checksums."""
    state = SimpleNamespace(files={}, requests=[], truncated_path=None, ranges=[], faults=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path[1:])
            if (content := state.files.get(self.path[1:])) is None:
                self.send_error(404)
                return
            fault = state.faults.pop(0) if state.faults and self.path.endswith(".jsonl") else None
            offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
            state.ranges.append(offset)
            if fault == "drop":
                return
            if fault == "unavailable" or offset >= len(content):
                self.send_error(503 if fault else 416)
                return
            if fault == "ignore range" or self.path[1:] == state.truncated_path:
                offset = 0
            self.send_response(206 if offset else 200)
            if offset:
                self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
            if fault != "one line, no length":
                self.send_header("Content-Length", str(len(content) - offset))
            self.end_headers()
            if fault == "truncate" or self.path[1:] == state.truncated_path:
                content = content[: offset + 10]
            elif fault == "one line, no length":
                content = content[: content.index(b"\n", offset) + 1]
            self.wfile.write(content[offset:])

        def log_message(self, *_):
            pass

    def serve_file(remote, content):
        state.files[remote.path] = content
        algorithm = remote.checksum and remote.checksum.partition(":")[0]
        return replace(
            remote,
            line_count=remote.line_count and len(SCENES),
            checksum=algorithm and f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}",
        )

    official, archive = downloads.DATA_SETS, io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zip_file:
        for member, path in zip(
            official["coco"].splits["validation"], write_coco(SCENES, tmp_path)[0], strict=True
        ):
            zip_file.write(path, member.path)
    paths, options = write_open_images(SCENES, tmp_path)
    split = tuple(
        map(
            serve_file,
            official["open-images"].splits["validation"],
            (path.read_bytes() for path in paths),
            strict=False,
        )
    )
    names = serve_file(official["open-images"].names, options["names"].read_bytes())

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        state.url = f"http://127.0.0.1:{http.server_port}"
        unused_host = f"{state.url}/official"
        local_data_sets = {
            "coco": replace(
                official["coco"],
                host=unused_host,
                archive=serve_file(official["coco"].archive, archive.getvalue()),
            ),
            "open-images": replace(
                official["open-images"], host=unused_host, splits={"validation": split}, names=names
            ),
        }
        monkeypatch.setattr(downloads, "DATA_SETS", local_data_sets)
        monkeypatch.setattr(downloads, "_RETRY_DELAY_SECONDS", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http.shutdown()


@pytest.fixture
def run_download(cli, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, **options: cli(
        "download", name, "-o", "my data", "--split", "validation", "--mirror", server.url, **options
    )


def list_downloads(tmp_path):
    return sorted(path.name for path in (tmp_path / "my data").iterdir() if not path.name.startswith("."))


@pytest.mark.parametrize("name", ["coco", "open-images"])
def test_the_printed_command_learns_and_nothing_is_downloaded_twice(cli, run_download, server, name):
    command = run_download(name).out
    cli(*shlex.split(command)[1:])
    counts = comodal.load(f"{name}.comodal").counts
    assert (counts.labels, counts.scenes, counts.texts) == (["cat", "dog"], 3, 3)
    server.requests.clear()
    assert run_download(name).out == command
    assert not server.requests


@pytest.mark.parametrize("fault", ["truncated", "altered", "missing"])
@pytest.mark.parametrize("file_index", [0, 1], ids=["with a checksum", "without"])
def test_a_failed_download_leaves_no_file_and_the_next_run_finishes(
    run_download, server, tmp_path, fault, file_index
):
    remote = downloads.DATA_SETS["open-images"].splits["validation"][file_index]
    content = server.files[remote.path]
    if fault == "truncated":
        server.truncated_path = remote.path
    else:
        server.files[remote.path] = b"<html>Sign in</html>" if fault == "altered" else None
    assert remote.name in run_download("open-images", fails=True).err.splitlines()[-1]
    assert len(list_downloads(tmp_path)) == 1 + file_index
    server.truncated_path, server.files[remote.path], server.requests = None, content, []
    run_download("open-images")
    assert (len(server.requests), len(list_downloads(tmp_path))) == (2 - file_index, 3)


@pytest.mark.parametrize(
    ("faults", "offsets"),
    [
        (["truncate"] * 6, [0, 10, 20, 30, 40, 50, 60]),
        (["truncate", "drop", "unavailable"], [0, 10, 10, 10]),
        (["truncate", "ignore range"], [0, 10]),
        (["one line, no length"], None),
    ],
)
def test_an_interrupted_download_resumes(run_download, server, tmp_path, faults, offsets):
    remote = downloads.DATA_SETS["open-images"].splits["validation"][1]
    content, server.faults = server.files[remote.path], list(faults)
    run_download("open-images")
    assert (tmp_path / "my data" / remote.name).read_bytes() == content
    assert server.ranges[2:] == (offsets or [0, content.index(b"\n") + 1])
    assert not list((tmp_path / "my data").glob("*.download"))


def test_the_next_run_resumes(run_download, server):
    server.faults = ["truncate", "drop", "drop", "drop"]
    run_download("open-images", fails=True)
    server.ranges.clear()
    run_download("open-images")
    assert server.ranges == [10]


def test_a_file_that_lacks_lines_is_never_accepted(run_download, server, tmp_path):
    remote = downloads.DATA_SETS["open-images"].splits["validation"][1]
    server.files[remote.path] = server.files[remote.path].splitlines(keepends=True)[0]
    assert "incomplete" in run_download("open-images", fails=True).err
    assert remote.name not in list_downloads(tmp_path)
    (tmp_path / "my data" / remote.name).write_bytes(server.files[remote.path])
    assert "move or delete it" in run_download("open-images", fails=True).err


def test_a_different_file_of_that_name_is_not_overwritten(run_download, tmp_path):
    existing_path = tmp_path / "my data" / "class-descriptions-boxable.csv"
    existing_path.parent.mkdir()
    existing_path.write_text("/m/00,My own name\n")
    assert "move or delete it" in run_download("open-images", fails=True).err
    assert existing_path.read_text() == "/m/00,My own name\n"


def test_bad_options_are_rejected_before_any_request(cli, server):
    assert (
        "unknown split" in cli("download", "coco", "--split", "test", "--mirror", server.url, fails=True).err
    )
    assert "http://" in cli("download", "coco", "--mirror", "a-directory", fails=True).err
    assert not server.requests
