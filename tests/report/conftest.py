import shutil

import pytest

from tests.support import cli


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="drives the browser")
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, capsys, tmp_path):
    """Opens a command's page with no network. An error, a dialog or a request fails the test."""
    context, events = browser.new_context(offline=True), []

    def opened(*arguments):
        assert cli(capsys, *arguments, "-o", tmp_path / "r.html").code == 0
        page = context.new_page()
        page.on("pageerror", events.append)
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.on("request", lambda r: r.is_navigation_request() or events.append(r.url))
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield opened
    context.close()
    assert events == []
