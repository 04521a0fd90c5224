"""The JSON API: its results, its refusals, and a gallery that is replaced under load."""

import socket
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from threading import Event

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from synthetic_spaces import WIDTHS, build_random_space, sample_normal

import comodal
from comodal.spaces.serialization import compute_fingerprint

TestClient = pytest.importorskip("fastapi.testclient", reason="needs the serve extra").TestClient
httpx = pytest.importorskip("httpx2")
Image = pytest.importorskip("PIL.Image")

TOKEN = "a-long-secret"


@pytest.fixture(scope="module")
def client(collection):
    return TestClient(comodal.create_app(collection.space, collection.galleries, **collection.previews))


def create_small_app(**options):
    return comodal.create_app(build_random_space(), {"b": sample_normal(5, WIDTHS["b"])}, **options)


def assert_same_results(response, expected):
    assert response.status_code == 200, response.text
    assert_frame_equal(pl.DataFrame(response.json()), expected, check_dtypes=False, abs_tol=1e-4)


def test_every_kind_of_query_gives_the_results_of_search(client, collection):
    space, photo = collection.space, (collection.directory / "photos/7.png").read_bytes()
    photos, captions = ({name: path} for name, path in collection.galleries.items())
    vectors = np.asarray(comodal.read_view(collection.galleries["text"]))[:3]
    for body, expected in [
        ({"text": "a dog"}, space.search(text="a dog", gallery=photos)),
        (
            {"text": ["a", "cat"], "among": ["3.png", 4]},
            space.search(text=["a", "cat"], gallery=photos, among="3.png"),
        ),
        ({"view": "text", "vectors": vectors.tolist(), "k": 2}, space.search({"text": vectors}, photos, k=2)),
        ({"view": "text", "vectors": vectors[0].tolist()}, space.search({"text": vectors[0]}, photos)),
        ({"item": "7.png"}, space.search(photos, photos, items="7.png")),
    ]:
        assert_same_results(client.post("/search", json=body), expected)
    expected = space.search(image=photo, gallery=captions, texts=collection.previews["texts"], k=3)
    for upload in ({"content": photo}, {"files": {"file": photo}}):
        assert_same_results(client.post("/search/image?gallery=text&k=3", **upload), expected)
    second_caption = client.post("/search", json={"item": "7.png", "row": 47, "gallery": "text"}).json()
    assert (second_caption[0]["item"], second_caption[0]["row"]) == ("7.png", 47)


def test_the_server_describes_itself(client, collection):
    health = client.get("/health").json()
    assert health["fingerprint"] == compute_fingerprint(collection.space)
    assert [gallery["rows"] for gallery in health["galleries"]] == [40, 80]
    assert {"/search", "/search/{modality}", "/health"} <= client.get("/openapi.json").json()["paths"].keys()
    assert client.get("/docs").status_code == 404


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "one of text"),
        ({"text": " "}, "empty"),
        ({"text": "a", "k": 1001}, "k: Input should be less than or equal to 1000"),
        ({"text": "a", "k": 0}, "k:"),
        ({"text": "a", "top": 3}, "top:"),
        ({"text": "a" * 10_001}, "at most 10000"),
        ({"text": ["a"] * 33}, "at most 32"),
        ({"text": "a", "gallery": "sound"}, "unknown gallery"),
        ({"item": "0.png"}, "no item"),
        ({"vectors": [[1.0]]}, "give the view"),
        ({"view": "text", "vectors": []}, "columns"),
        ({"view": "text", "vectors": [[1.0], [1.0, 2.0]]}, "different lengths"),
        ({"view": "text", "vectors": [[1.0, 2.0]]}, "has 2 columns"),
        ({"view": "text", "vectors": [[1e300] * 16]}, "large|norm"),
        ([1], "JSON object"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause(client, body, message):
    response = client.post("/search", json=body)
    assert response.status_code == 422
    assert pl.Series([response.json()["detail"]]).str.contains(message).item(), response.text


def test_an_id_with_an_unpaired_surrogate_is_refused(client):
    for body in (r'{"item": "\ud800"}', r'{"text": "a", "among": ["\ud800"]}'):
        assert (
            client.post("/search", content=body, headers={"Content-Type": "application/json"}).status_code
            == 422
        )


def test_url_parameters_are_applied_or_refused(client, collection):
    photo = (collection.directory / "photos/7.png").read_bytes()
    results = client.post("/search/image?among=1.png&among=2.png", content=photo).json()
    assert sorted(result["item"] for result in results) == ["1.png", "2.png"]
    assert "'amongst'" in client.post("/search/image?amongst=1.png", content=photo).json()["detail"]
    assert "JSON body" in client.post("/search?k=1", json={"text": "a"}).json()["detail"]


def test_slow_uploads_do_not_block_other_searches(collection, monkeypatch):
    from comodal.spaces.querying import query_encoding

    has_started, may_finish, encode_queries = Event(), Event(), query_encoding.encode_queries

    def encode_slowly(*arguments, **options):
        has_started.set()
        assert may_finish.wait(30)
        return encode_queries(*arguments, **options)

    monkeypatch.setattr(query_encoding, "encode_queries", encode_slowly)
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)
    photo = (collection.directory / "photos/7.png").read_bytes()
    with (
        TestClient(comodal.create_app(collection.space, collection.galleries)) as client,
        ThreadPoolExecutor() as pool,
    ):
        uploads = [pool.submit(client.post, "/search/image", content=photo) for _ in range(3)]
        assert has_started.wait(30)
        assert client.post("/search", json={"item": "7.png"}).status_code == 200
        may_finish.set()
        assert [upload.result().status_code for upload in uploads] == [200] * 3


def test_a_failed_reload_is_retried(tmp_path, monkeypatch):
    from comodal.server import galleries

    outcomes = iter(["old", RuntimeError("transient"), "new"])

    def open_snapshot():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return galleries.Snapshot(outcome, {})

    watched = galleries.WatchedGallery(open_snapshot, [tmp_path / "gallery"])
    (tmp_path / "gallery").write_text("new")
    monkeypatch.setattr(galleries, "monotonic", lambda: 0)
    assert [watched.get_snapshot().gallery for _ in range(2)] == ["old", "old"]
    assert watched.error == "transient"
    monkeypatch.setattr(galleries, "monotonic", lambda: 10)
    assert (watched.get_snapshot().gallery, watched.error) == ("new", None)


def test_mounted_apps_keep_their_cookies_apart():
    from fastapi import FastAPI

    site = FastAPI()
    for name in ("first", "second"):
        site.mount(f"/{name}", create_small_app(token=f"{name}-{TOKEN}"))
    client = TestClient(site)
    for name in ("first", "second"):
        assert client.get(f"/{name}/health?token={name}-{TOKEN}").json()["status"] == "ok"
    assert [client.get(f"/{name}/items").status_code for name in ("first", "second")] == [200, 200]
    assert len({cookie.name for cookie in client.cookies.jar}) == 2
    assert "cookie" not in client.get("/other").request.headers


def test_large_and_unreadable_uploads_are_refused(client, collection):
    Image.new("1", (8000, 8000)).save(large_image := BytesIO(), "PNG")
    truncated = (collection.directory / "photos/7.png").read_bytes()[:200]
    for content, status in [(large_image.getvalue(), 413), (b"text", 415), (b"", 415), (truncated, 422)]:
        assert client.post("/search/image", content=content).status_code == status
    assert client.post("/search/audio", content=b"text").status_code == 415
    for path in ("/search", "/search/image"):
        for content in (bytes(21_000_000), (bytes(1_000_000) for _ in range(21))):
            assert client.post(path, content=content).status_code == 413


def test_only_the_galleries_images_are_served(client, collection):
    response = client.get("/thumbnail", params={"item": f"{collection.markup}.png", "size": 20})
    assert Image.open(BytesIO(response.content)).size == (20, 12)
    for item in ("private.png", "../captions.csv", str(collection.directory / "photos/7.png")):
        assert client.get("/thumbnail", params={"item": item}).status_code == 404
    assert client.get("/photos/7.png").status_code == 404


def test_other_sites_are_refused():
    client = TestClient(create_small_app(allowed_hosts=["search.example.org"]), "http://127.0.0.1:8000")
    statuses = {"localhost:8000": 200, "[::1]": 200, "Search.example.org": 200, "example.com": 400}
    statuses |= {"localhost.example.com": 400, "example.com@localhost": 400, "192.0.2.1": 400, "[": 400}
    assert {host: client.get("/", headers={"Host": host}).status_code for host in statuses} == statuses
    statuses = {
        "http://127.0.0.1:8000": 200,
        "http://localhost:3000": 403,
        "https://example.com": 403,
        "null": 403,
    }
    assert {url: client.get("/", headers={"Origin": url}).status_code for url in statuses} == statuses


def test_another_address_requires_a_token(cli, tmp_path):
    build_random_space().save(tmp_path / "space")
    assert "needs a token" in cli("serve", tmp_path / "space", "b=b.npy", "--host", "0.0.0.0", fails=True).err
    assert TestClient(create_small_app(), "http://192.0.2.1").get("/health").status_code == 403

    client = TestClient(create_small_app(token=TOKEN), "http://192.0.2.1")
    for path in ("/", "/health", "/items", "/thumbnail?item=0", "/openapi.json", "/?token=wrong"):
        assert client.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert client.get("/health", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert str(client.get(f"/?token={TOKEN}&q=dog").url) == "http://192.0.2.1/?q=dog"
    assert client.get("/health").status_code == 200


def test_a_port_in_use_is_named(cli, tmp_path):
    build_random_space().save(tmp_path / "space")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"port {port}" in cli("serve", tmp_path / "space", "b=b.npy", "--port", port, fails=True).err


def test_concurrent_clients_see_one_version_of_a_gallery_that_is_replaced(run_server, tmp_path):
    space, path, query = build_random_space(), tmp_path / "b.parquet", sample_normal(WIDTHS["a"])
    space.save(tmp_path / "space")
    versions = [
        comodal.View(sample_normal(2000, WIDTHS["b"], seed=seed), [f"{seed}/{row}" for row in range(2000)])
        for seed in range(4)
    ]
    expected = [space.search({"a": query}, {"b": version})["item"].to_list() for version in versions]
    versions[0].save(path)
    with run_server(tmp_path / "space", f"b={path}") as url, httpx.Client(base_url=url, timeout=60) as client:

        def search_items(_=None):
            response = client.post("/search", json={"view": "a", "vectors": [query.tolist()]})
            return [result["item"] for result in response.raise_for_status().json()]

        assert client.get("/", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        with ThreadPoolExecutor(8) as pool:
            for index, items in enumerate(pool.map(search_items, range(200), buffersize=16)):
                assert items in expected
                if index in (50, 100):
                    versions[index // 50].save(path, force=True)
        for damage_file in (lambda: path.write_bytes(b"PAR1"), path.unlink):
            damage_file()
            assert search_items() == expected[2]
            assert "b.parquet" in client.get("/health").json()["galleries"][0]["error"]
        versions[3].save(path)
        assert search_items() == expected[3]
        assert client.get("/health").json()["galleries"][0]["error"] is None
