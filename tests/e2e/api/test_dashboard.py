"""The dashboard in headless Chromium. QWARM_SCREENSHOTS names a folder to leave pictures in."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

from agent import CHAT, assistant, cached, system, user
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


def test_it_shows_the_queue_and_cancels(page, fresh):
    page.driver.get(fresh.url)
    page.await_text("#queue", "Nothing is running")
    with fresh.open(
        "POST",
        CHAT,
        {"messages": [user(fresh.filler(200000, 1))], "stream": True},
        {"User-Agent": "claude-cli/2.1 (external)"},
    ):
        page.await_text("#queue", "s left")
        page.await_text("#prefill", "tokens/s now")
        assert page.ask("document.querySelector('#queue .computed').offsetWidth") > 0
        assert page.text("#queue .client") == "claude-cli"
        page.find("#queue button").click()
        page.await_text("#recent", "cancelled")
        page.await_text("#queue", "Nothing is running")


def test_it_manages_the_store_and_shows_refusals(page, fresh):
    def stats():
        return fresh.get("/v1/cache/stats")

    def confirm(selector, accept=True):
        page.find(selector).click()
        dialog = page.driver.switch_to.alert
        (dialog.accept if accept else dialog.dismiss)()

    kept, forgotten = fresh.filler(900, 1), fresh.filler(900, 2)
    fresh.chat(kept)
    fresh.chat(forgotten)
    fresh.request("POST", "/<b>x", {}, {"User-Agent": "<img src=x>"})
    page.driver.get(fresh.url)
    page.await_text("#refused", "404 /<b>xthere is no route")
    assert page.text("#refused .client") == "<img"
    assert page.ask("document.querySelector('img, #refused b')") is None
    assert "in main memory" in page.text("#models")

    page.find("#recent summary").click()
    confirm("#recent button")
    await_true(lambda: page.ask("document.querySelectorAll('#recent button').length") == 1)
    assert cached(fresh.chat(forgotten)) == 0 and cached(fresh.chat(kept)) > 0

    page.find("#cap").send_keys("lots", Keys.ENTER)
    page.await_text("#error", "must be a number of bytes or a size")
    page.find("#cap").clear()
    page.find("#cap").send_keys("2", Keys.ENTER)
    page.await_text("#disk", "of 2\xa0GiB")
    assert stats()["max_bytes"] == 2 << 30 and not page.find("#error").is_displayed()

    epoch = stats()["epoch"]
    confirm("#clear-store", accept=False)
    confirm("#clear-store")
    await_true(lambda: page.ask("document.querySelector('#recent button')") is None)
    assert fresh.log.count("cache: cleared") == 1 and stats()["epoch"] > epoch

    box = page.find("#chat textarea")
    for field in ("#base-url", "#launch"):
        page.find(f"[data-copies='{field}']").click()
        box.send_keys(Keys.CONTROL, "v")
    assert box.get_property("value") == f"{fresh.url}/v1qwarm launch claude --url {fresh.url}"


MARKDOWN = {
    "# A *b* **`c`** ~~d~~": "<h3>A <em>b</em> <strong><code>c</code></strong> <del>d</del></h3>",
    "snake_case_name, 2 * 3 * 4, \\*x\\*": "<p>snake_case_name, 2 * 3 * 4, *x*</p>",
    "```c\n<b>*p*\n\n```\nend": "<pre><code>&lt;b&gt;*p*\n</code></pre><p>end</p>",
    "```\nstill open": "<pre><code>still open</code></pre>",
    "2. a\n   - b\n\n3. c": (
        '<ol start="2"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
    ),
    "> a\n> b\n\n---": "<blockquote><p>a\nb</p></blockquote><hr>",
    "|a|b|\n|-|:-:|\n|1|2|": (
        "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2</td></tr></table>"
    ),
    "[a](javascript:f(1)) <img src=x>": "<p>[a](javascript:f(1)) &lt;img src=x&gt;</p>",
    "![a](https://b.example/c)": (
        '<p><a href="https://b.example/c" title="https://b.example/c" target="_blank" '
        'rel="noopener noreferrer">a</a></p>'
    ),
}


def test_markdown_becomes_only_harmless_elements(page, tiny):
    def render(texts):
        script = """const [texts] = arguments;
            const { renderMarkdown } = await import("./dashboard/markdown.js");
            return texts.map((t) => renderMarkdown(t).innerHTML.replaceAll(' class=""', ""));"""
        return page.driver.execute_script(script, texts)

    page.driver.get(tiny.url)
    assert render(list(MARKDOWN)) == list(MARKDOWN.values())
    pieces = [*'*_`~[]()<>|#-\\!" \n\n\rx', "```", "1. ", "- ", "> ", "|-|\n", HOSTILE]
    pieces += ["[a](", "](", "https://a", "javascript:"]
    rng = random.Random(1)
    texts = ["".join(rng.choices(pieces, k=60)) for _ in range(300)]
    texts += [piece * 5000 for piece in pieces]
    html = render(texts)
    tags = set(re.findall(r"<(\w+)", re.sub(r'="[^"]*"', "", "".join(html))))
    allowed = "p a em strong del code pre ul ol li blockquote hr table tr th td h3 h4 h5 h6"
    assert {"a", "pre", "li"} <= tags <= set(allowed.split())
    assert set(re.findall(r'<a href="(.{6})', "".join(html))) == {"https:"}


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
        assert "--api-key KEY" in page.text("#launch")

        shown = page.text("#messages")
        page.driver.refresh()
        page.await_text("#state", "idle")
        assert page.text("#messages") == shown
        page.find("#clear").click()
        page.driver.refresh()
        page.await_text("#state", "idle")
        assert page.text("#messages") == ""
