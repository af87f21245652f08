"""Opens reports in headless Chromium, which can reach no host."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def opened(browser, file, width=1280):
    """The page must make no request, open no dialog, and log no error."""
    page, faults = browser.new_page(viewport={"width": width, "height": 900}), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda each: each.url == file.as_uri() or faults.append(each))
    page.goto(file.as_uri())
    assert not faults
    yield page
    assert not faults
    assert page.locator("body").evaluate(
        "e => !/NaN|undefined|Infinity/.test(e.innerHTML.split('<script')[0])"
    )
    page.close()
