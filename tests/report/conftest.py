from contextlib import ExitStack

import pytest


@pytest.fixture
def open_report(browser):
    """A function that opens and draws a report. A page error or a request fails the test."""
    errors = []

    def block_requests(route):
        if route.request.is_navigation_request() and route.request.url.startswith("file:"):
            route.continue_()
        else:
            errors.append(route.request.url)
            route.abort()

    def open_page(path, width=1200, **options):
        page = pages.enter_context(browser.new_page(viewport={"width": width, "height": 900}, **options))
        page.set_default_timeout(120_000)
        page.route("**/*", block_requests)
        page.on(
            "console", lambda message: message.type in ("error", "warning") and errors.append(message.text)
        )
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        page.wait_for_selector("html[aria-busy=false]")
        return page

    with ExitStack() as pages:
        yield open_page
    assert errors == []
