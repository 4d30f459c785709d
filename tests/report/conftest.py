import re
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def opened(browser):
    """Opens a page with the network off. Any request, error or alert fails the test."""
    problems = []
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 900}) as context:
        tab = context.new_page()
        tab.on("console", lambda said: said.type == "error" and problems.append(said.text))
        tab.on("request", lambda r: re.match("file:|data:|blob:", r.url) or problems.append(r.url))
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("dialog", lambda dialog: problems.append(dialog))
        yield lambda path, view="": tab.goto(path.as_uri() + view) and tab
    assert problems == []
