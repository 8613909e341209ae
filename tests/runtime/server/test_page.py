"""The page, in headless Chromium: the system's, or else Playwright's. `make test-all` installs one."""

import os
import shutil

import pytest

from oar_runtime.documents import parse_document
from tests.runtime.server.serving import serving
from tests.support.documents import Boxes, Script, make_pdf

MARKUP = '<img src=x onerror="document.title=1"> <script>document.title=2</script> <b>bold</b>'
TABLE = "<table><tr><td colspan=2>&lt;i&gt;wide</td></tr><tr><td>a</td><td>b</td></tr></table>"
DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def test_the_page_may_run_only_its_own_code(client):
    page = client.get("/")
    assert "default-src 'none'" in (policy := page.headers["Content-Security-Policy"])
    assert policy.count("sha256-") == 2 and "unsafe" not in policy and "innerHTML" not in page.text


@pytest.fixture
def tab():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, chromium_sandbox=os.geteuid() != 0)
        yield browser.new_page()
        browser.close()


@pytest.mark.slow
def test_a_dropped_document_is_shown_with_its_boxes_and_markup_stays_text(engine, tab, monkeypatch):
    def parse(source, **_):
        boxes = Boxes(("text", (40, 20, 360, 80)), ("table", (40, 100, 200, 180)))
        return parse_document(source, engine.processor.reader, Script(MARKUP, TABLE), boxes, dpi=144)

    monkeypatch.setattr(engine, "parse", parse)
    problems = []
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
    with serving(engine, api_key="secret") as client:
        tab.goto(client.url)
        tab.evaluate(DROP, ["<u>name.pdf", list(make_pdf(["Hello"]))])
        tab.fill("#key", "secret")  # it appears once the server has asked for it
        tab.press("#key", "Enter")
        tab.get_by_text("Read 1 page of <u>name.pdf.").wait_for()

        assert tab.inner_text(".block.text") == MARKUP
        assert tab.locator("td").all_inner_texts() == ["<i>wide", "a", "b"]
        assert tab.get_attribute("td", "colspan") == "2"
        assert tab.locator("article img, main script, main b, main i, u").count() == 0
        assert tab.eval_on_selector("figure img", "image => image.naturalWidth") == 400
        picture, box, text = (tab.locator(s).first.bounding_box() for s in ("figure img", ".box", "article"))
        placed = [(box["x"] - picture["x"]) / picture["width"], box["height"] / picture["height"]]
        assert placed == pytest.approx([0.1, 0.3], abs=0.01) and tab.locator(".box").count() == 2
        assert text["x"] >= picture["x"] + picture["width"]

        tab.check("#source")
        (page,) = parse(make_pdf(["Hello"]))
        assert tab.inner_text("pre") == page.markdown
        with tab.expect_download() as download:
            tab.click("#save")
        assert download.value.path().read_text() == page.markdown

        tab.set_input_files("#file", {"name": "<u>.png", "mimeType": "image/png", "buffer": b"no picture"})
        tab.get_by_text("<u>.png is not a PDF").wait_for()
    assert (tab.title(), problems) == ("oar-trt", [])
