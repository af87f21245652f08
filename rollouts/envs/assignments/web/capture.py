"""The program in the grading sandbox that plays the same actions on each page, and records them.

It uses a real mouse and keyboard, and reads the layout through the browser's own protocol, so a
page's scripts cannot answer in its place. It writes a file of JSON for each page.
"""

import asyncio
import base64
import json
import secrets
import shutil
import time
from pathlib import Path
from typing import Any

from playwright.async_api import Browser, Error, Page, Route, async_playwright

ADDRESS = "http://page.invalid/"
POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'"
STYLES = ["display", "visibility", "opacity", "background-color"]
FLAGS = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-lcd-text"]
LEAST_PATIENCE_S = 15.0
_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


class BrowserSession:
    def __init__(self, job: dict[str, Any], source: str) -> None:
        self.record: dict[str, Any] = {"states": [], "faults": [], "has_drawn": False}
        self._job, self._source, self._secret = job, source, secrets.token_hex(8)
        self._is_served = False

    async def play(self, browser: Browser) -> None:
        job, fault = self._job, self.record["faults"].append
        page = await browser.new_page(viewport={"width": job["width"], "height": job["height"]})
        page.on("pageerror", lambda error: fault(f"it throws {error}"))
        page.on("frameattached", lambda _: fault("it has a frame"))
        page.on("popup", lambda _: fault("it opens a window"))
        page.on("console", lambda message: self._on_console(message.text))
        await page.add_init_script(f"({job['guard']})('{self._secret}', {int(job['is_webgl'])})")
        await page.route("**/*", self._serve)
        await page.goto(ADDRESS)
        session = await page.context.new_cdp_session(page)
        for action in [None, *job["actions"]]:
            if action:
                await _act(page, *action)
            await page.evaluate(_TWO_FRAMES)
            layout = await session.send("DOMSnapshot.captureSnapshot", {"computedStyles": STYLES})
            is_pictured = job["is_pictured"] or not action
            picture = await page.screenshot(animations="disabled") if is_pictured else b""
            state = {"layout": layout, "picture": base64.b64encode(picture).decode()}
            self.record["states"].append(state)
        if page.url.partition("#")[0] != ADDRESS:
            fault("it leaves for another address")
        await page.close()

    async def _serve(self, route: Route) -> None:
        if self._is_served:
            self.record["faults"].append(f"it loads {route.request.url}")
            await route.abort()
        else:
            self._is_served = True
            headers = {"Content-Security-Policy": POLICY, "Content-Type": self._job["media_type"]}
            await route.fulfill(body=self._source, headers=headers)

    def _on_console(self, text: str) -> None:
        if text == f"{self._secret}drawn":
            self.record["has_drawn"] = True
        elif text.startswith(prefix := f"{self._secret}fault "):
            self.record["faults"].append(text.removeprefix(prefix))


async def _act(page: Page, kind: str, x: int, y: int, text: str) -> None:
    if kind == "resize":
        await page.set_viewport_size({"width": x, "height": y})
    elif kind == "press":
        await page.keyboard.press(text)
    elif kind == "hover":
        await page.mouse.move(x, y)
    else:
        await page.mouse.click(x, y)
    if kind == "type":
        await page.keyboard.press("Control+A")
        await page.keyboard.press("Backspace")
        await page.keyboard.type(text)


def _save(name: str, record: object) -> None:
    """Write the file atomically, as a page may get this program killed."""
    text = json.dumps(record, ensure_ascii=False)
    Path("partial").write_bytes(text.encode(errors="replace"))
    Path("partial").rename(name)


async def _capture(job: dict[str, Any]) -> None:
    if not (program := shutil.which(job["chromium"])):
        raise SystemExit(f"there is no program {job['chromium']}")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=FLAGS)
        reference, began = BrowserSession(job, job["reference"]), time.monotonic()
        await reference.play(browser)
        _save("reference.json", reference.record)
        visit, patience_s = BrowserSession(job, job["candidate"]), 5 * (time.monotonic() - began)
        try:
            await asyncio.wait_for(visit.play(browser), max(LEAST_PATIENCE_S, patience_s))
        except (Error, TimeoutError):
            visit.record["faults"].append("it hangs, crashes or leaves for another address")
        faults = [each[:300] for each in visit.record["faults"][:1]]
        _save("candidate.json", {"faults": faults} if faults else visit.record)


def main(job: str) -> None:
    try:
        asyncio.run(_capture(json.loads(job)))
    except Error as error:
        raise SystemExit(error.message.partition("\n")[0]) from None
