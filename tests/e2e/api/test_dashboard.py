"""The dashboard in headless Chromium. QWARM_SCREENSHOTS names a folder to leave pictures in."""

import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

from agent import CHAT, assistant, system, user
from harness.server import Server, await_true, reserved_port

HOSTILE = "<img src=x onerror=window.hit=1></pre><script>hit=1</script>‮"

pytestmark = pytest.mark.heavy


class Page:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def ask(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def text(self, selector):
        script = (
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent).join()"
        )
        return self.driver.execute_script(script, selector)

    def await_text(self, selector, text):
        await_true(lambda: text in self.text(selector))

    def emulate(self, width, scheme):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 600}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        applied = f"matchMedia('(width: {width}px) and (prefers-color-scheme: {scheme})')"
        await_true(lambda: self.ask(applied + ".matches"))

    def brightness(self):
        colour = self.ask("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("there is no chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(flag)
    options.add_argument("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with reserved_port() as port:
        service = webdriver.ChromeService(shutil.which("chromedriver"), port)
        with webdriver.Chrome(options, service) as driver:
            yield driver


@pytest.fixture
def page(browser):
    page = Page(browser)
    page.emulate(1200, "light")
    yield page
    browser.get("about:blank")
    browser.get_log("browser")


def test_it_shows_reuse_and_explains_a_miss_as_text(page, tmp_path, port):
    with Server("random:tiny", tmp_path, "--served-model-name", HOSTILE, "--port", port) as server:
        page.driver.get(server.url)
        page.await_text("#recent", "None yet")
        opening = system(server.filler(1200, 1))
        server.chat([opening, user("<b>Known</b>"), assistant("Yes"), user("More")])
        server.chat([opening, user("<b>Known</b>"), assistant("Yes"), user("More")])
        server.chat([opening, user("<b>" + HOSTILE + "W" * 300), assistant("Yes"), user("More")])
        page.await_text("#hit-count", "2 of 3")
        page.await_text("#recent .cause", "the first user message differs")
        assert page.text("#hit-rate") == "66.6%"
        assert HOSTILE in page.text("#model")
        assert not page.find("#recent pre").is_displayed()
        page.find("#recent summary").click()
        assert page.find("#recent pre").is_displayed()
        assert "<b>Known</b>" in page.text("#recent .had")
        assert "<b>" + HOSTILE in page.text("#recent .got")
        widths = page.ask(
            "[...document.querySelector('#recent .bar').children].map(e => e.offsetWidth)"
        )
        newest = server.get("/v1/requests")["data"][0]
        share = newest["reused_tokens"] / newest["prompt_tokens"]
        assert widths[0] / sum(widths) == pytest.approx(share, abs=0.02)
        assert page.ask("document.querySelectorAll('#ttft .dot').length") == 3

        for width, scheme in ((1200, "light"), (1200, "dark"), (360, "light")):
            page.emulate(width, scheme)
            assert page.ask("document.documentElement.scrollWidth") <= width
            assert (page.brightness() > 128) == (scheme == "light")
            if folder := os.environ.get("QWARM_SCREENSHOTS"):
                page.driver.save_screenshot(Path(folder, f"{width}-{scheme}.png"))
        page.find("#theme").click()
        assert page.brightness() < 128

        server.chat("Another")
        page.await_text("#hit-count", "2 of 4")
        assert page.ask("document.querySelectorAll('#recent [open]').length") == 1
        assert page.ask("window.hit ?? document.querySelector('img, body script')") is None
        loaded = page.ask("performance.getEntriesByType('resource').map(e => e.name)")
        assert loaded and all(url.startswith(server.url) for url in loaded)
        assert page.driver.get_log("browser") == []
        assert "refused" not in server.log
    page.await_text("#state", "not answering")


def test_it_shows_the_queue(page, fresh):
    page.driver.get(fresh.url)
    page.await_text("#queue", "Nothing is running")
    with fresh.open("POST", CHAT, {"messages": [user(fresh.filler(200000, 1))], "stream": True}):
        page.await_text("#queue", "s left")
        page.await_text("#prefill", "tokens/s now")
        assert page.ask("document.querySelector('#queue .computed').offsetWidth") > 0
    page.await_text("#recent", "cancelled")


def test_the_chat_box_behind_a_key(page, smollm, tmp_path):
    flags = "--api-key", "clé", "--default-temperature", 0
    with Server(smollm, tmp_path, *flags) as server:
        page.driver.get(server.url)
        page.await_text("#state", "locked")
        assert not page.find("main").is_displayed() and page.text("#model") == ""
        page.find("#key").send_keys("wrong", Keys.ENTER)
        page.await_text("#login-error", "not the key")
        page.find("#key").clear()
        page.find("#key").send_keys("clé", Keys.ENTER)
        page.await_text("#state", "idle")

        box = page.find("#chat textarea")
        box.send_keys("What is the capital of France?", Keys.ENTER)
        page.await_text("#messages", "tokens/s")
        assert "Paris" in page.text("#messages .answer")
        await_true(lambda: page.text("#send") == "Send")
        with server.paused():
            box.send_keys("<img src=x> Write a very long story.", Keys.ENTER)
            page.await_text("#send", "Stop")
            page.find("#send").click()
            page.await_text("#messages", "Stopped.")
        assert "<img src=x>" in page.text("#messages .user")
        assert page.ask("document.querySelector('img')") is None
