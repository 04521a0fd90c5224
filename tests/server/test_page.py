"""The search page in Chromium, against a real server."""

import pytest
from synthetic_spaces import WIDTHS, build_random_space, sample_normal

import comodal

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def url(collection, run_server):
    galleries = [f"{name}={path}" for name, path in collection.galleries.items()]
    previews = [argument for name, path in collection.previews.items() for argument in (f"--{name}", path)]
    with run_server(collection.directory / "photos.comodal", *galleries, *previews) as url:
        yield url


@pytest.fixture
def page(browser, url):
    """The page on a phone in dark mode. A script error, a dialog or an outside request fails the test."""
    errors = []
    with browser.new_page(viewport={"width": 390, "height": 800}, color_scheme="dark") as page:
        page.set_default_timeout(120_000)
        page.route(
            lambda target: target.startswith("http") and not target.startswith(url),
            lambda route: (errors.append(route.request.url), route.abort()),
        )
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        expect(page.locator(".card")).to_have_count(24)
        yield page
        assert not page.evaluate("document.documentElement.scrollWidth > innerWidth")
    assert errors == []


def test_a_search_by_keyboard_survives_back_and_reload(page, collection):
    space, photos = collection.space, {"image": collection.galleries["image"]}
    expected = space.search(text="a dog runs", gallery=photos, k=24)["item"].to_list()
    similar = space.search(photos, photos, items=expected[1], k=24)["item"].to_list()
    page.keyboard.type("a dog runs\n")
    expect(page.locator(".id")).to_have_text(expected)
    page.locator(".card").first.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".id")).to_have_text(similar)
    expect(page.locator("#heading")).to_be_focused()
    page.reload()
    expect(page.locator(".id")).to_have_text(similar)
    page.go_back()
    expect(page.locator(".id")).to_have_text(expected)
    expect(page.locator("#query")).to_have_value("a dog runs")
    page.click("#more")
    expect(page.locator(".card")).to_have_count(40)
    page.wait_for_function(
        "() => [...document.querySelectorAll('.card img')].some((image) => image.naturalWidth)"
    )
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 25)"


def test_a_dropped_photo_survives_reload_and_a_change_of_gallery(page, collection):
    photo = (collection.directory / "photos/7.png").read_bytes()
    page.evaluate(
        """(bytes) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "mine.png", { type: "image/png" }));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        list(photo),
    )
    expect(page.locator(".score").first).to_have_text("1.000")
    page.reload()
    expect(page.locator(".id").first).to_have_text("7.png")
    page.click("nav a:text-is('text')")
    captions = {"text": collection.galleries["text"]}
    expected = collection.space.search(
        image=photo, gallery=captions, texts=collection.previews["texts"], k=24
    )
    expect(page.locator(".text")).to_have_text(expected["text"].to_list())


def test_without_a_text_encoder_the_search_box_takes_an_id(browser, run_server, tmp_path):
    space, gallery = build_random_space(), {"b": comodal.View(sample_normal(5, WIDTHS["b"]), list("vwxyz"))}
    space.save(tmp_path / "space")
    gallery["b"].save(tmp_path / "b.npz")
    with run_server(tmp_path / "space", f"b={tmp_path / 'b.npz'}") as url, browser.new_page() as page:
        page.goto(url)
        expect(page.locator(".card")).to_have_count(5)
        page.fill("#query", "y")
        page.keyboard.press("Enter")
        expect(page.locator(".text")).to_have_text(
            space.search(gallery, gallery, items="y")["item"].to_list()
        )


def test_markup_stays_text(page, collection):
    page.fill("#query", collection.markup)
    page.keyboard.press("Enter")
    page.click("nav a:text-is('text')")
    expect(page.locator(".text").first).to_have_text(collection.markup)
    page.locator(".card").first.click()
    expect(page.locator("#heading")).to_have_text(f"More like “{collection.markup}”")
    expect(page.locator(".id").first).to_have_text(f"{collection.markup}.png")


def test_errors_are_shown_and_can_be_retried(page):
    page.set_input_files("#file", {"name": "notes.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.get_by_role("alert")).to_contain_text("not an image")
    page.context.set_offline(True)
    page.fill("#query", "a cat")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    page.click("#retry")
    expect(page.locator(".card")).to_have_count(24)
