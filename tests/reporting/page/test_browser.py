import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.reporting.page.folders import HOSTILE, page_of, write_large_run

pytestmark = pytest.mark.cpu_only("it draws, and trains nothing")

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LABELS = """() => [...document.querySelectorAll('svg text')].filter(text => text.checkVisibility()).map(text => {
    const box = text.getBoundingClientRect(), chart = text.closest('svg').getBoundingClientRect();
    const scale = chart.width / text.closest('svg').viewBox.baseVal.width;
    return {
        text: text.textContent,
        pixels: parseFloat(getComputedStyle(text).fontSize) * scale,
        inside: box.left >= chart.left - 1 && box.right <= chart.right + 1,
    };
})"""


def test_a_thousand_modules_and_incidents_can_be_read_offline_on_a_desk_and_on_a_phone(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None and os.environ.get("CI") != "true":
        pytest.skip("needs Chromium")
    assert chromium, "CI must install Chromium"
    write_large_run(tmp_path)
    assert len(page_of(tmp_path)) < 2**20
    address = (tmp_path / "report.html").as_uri()
    events = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(offline=True)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(address)
        for width in (1200, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("document.documentElement.scrollHeight") < 6000
            to_do = page.locator(".to-do").bounding_box()
            assert to_do["y"] + to_do["height"] < 700
            assert page.locator("svg:visible").count() == 3
            labels = page.evaluate(LABELS)
            assert [label for label in labels if label["pixels"] < 9 or not label["inside"]] == []
            assert HOSTILE[0] in [label["text"] for label in labels]
        assert page.locator("h1").inner_text() == f"Cured: fp16 overflow in {HOSTILE[0]}"
        assert set(HOSTILE[:3]) <= set(page.locator("td code").all_inner_texts())
        assert page.locator("script, img").count() == 0
        last = page.get_by_text("step 999: bad batch")
        assert not last.is_visible()
        page.get_by_text("996 skipped: NaN or inf in the batch").click()
        assert last.is_visible()
    assert [event for event in events if not event.startswith("data:")] == [address]
