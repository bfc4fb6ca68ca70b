import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """A headless page. The test fails if the page logs an error, opens a dialog or requests another file."""
    page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
    errors = []

    def record_request(request):
        if not (request.is_navigation_request() and request.url.startswith("file:")):
            errors.append(request.url)

    def record_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", record_request)
    page.on("dialog", record_dialog)
    yield page
    page.close()
    assert errors == []
