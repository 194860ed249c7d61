"""``make screenshot``: makes a guarded run, serves it with TensorBoard, and takes docs/images with Chromium."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

DOCS = Path(__file__).parent
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SETTLE_MS = 4000  # TensorBoard gives no sign when its charts have stopped moving


def find_browser() -> str:
    wanted = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else BROWSERS
    for name in wanted:
        if path := shutil.which(name):
            return path
    sys.exit(f"Found no browser named {' or '.join(wanted)}. Install Chromium, or set CHROMIUM to its path.")


@contextmanager
def served(directory: str) -> Iterator[str]:
    """Serve the directory on a free local port, and yield the address."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", ".", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True) as server:
        try:
            output = ""
            for line in server.stderr:
                output += line
                if address := re.search(r"http://127\.0\.0\.1:\d+/", line):
                    yield address[0]
                    return
            sys.exit(f"TensorBoard did not start:\n{output}")
        finally:
            server.terminate()


def photograph_charts(page: Page, address: str, file: Path) -> None:
    page.set_viewport_size({"width": 1820, "height": 1160})  # four charts across, and three down
    # Smoothing would turn each jump into a slope, and the outliers are the story.
    page.goto(f"{address}#custom_scalars&_smoothingWeight=0")
    page.get_by_text("Ignore outliers in chart scaling").click()
    page.get_by_text("Loss scale (log2)").wait_for()
    photograph_main_pane(page, file)


def photograph_rollback(page: Page, address: str, file: Path) -> None:
    page.set_viewport_size({"width": 1820, "height": 1160})
    page.goto(f"{address}#custom_scalars&_smoothingWeight=0")
    page.get_by_text("Ignore outliers in chart scaling").click()
    page.get_by_text("Half precision: range").click()  # folds it away
    page.mouse.move(0, 0)
    page.get_by_text("Half precision: the run").scroll_into_view_if_needed()
    photograph_main_pane(page, file)


def photograph_incidents(page: Page, address: str, file: Path) -> None:
    page.set_viewport_size({"width": 1600, "height": 910})
    page.goto(f"{address}#text")
    page.get_by_text("of the weights run in fp32").first.wait_for()
    photograph_main_pane(page, file)


def photograph_main_pane(page: Page, file: Path) -> None:
    page.wait_for_timeout(SETTLE_MS)
    page.locator("tf-dashboard-layout #center:visible").screenshot(path=file)


def photograph_report(page: Page, run: Path, file: Path) -> None:
    """Take the page down to its pins."""
    subprocess.run([sys.executable, "-m", "amp_recipes", "report", run], check=True)
    page.set_viewport_size({"width": 980, "height": 800})
    page.goto((run / "report.html").as_uri())
    height = page.get_by_role("heading", name="Pins").bounding_box()["y"] - 16
    page.screenshot(path=file, full_page=True, clip={"x": 0, "y": 0, "width": 980, "height": height})


def main() -> None:
    parser = argparse.ArgumentParser(description="Take the screenshots of the dashboard and the report.")
    parser.add_argument("--images", type=Path, default=DOCS / "images", help="where they go")
    images = parser.parse_args().images
    browser_path = find_browser()
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, DOCS.resolve() / "dashboard_run.py", directory], check=True)
        with served(directory) as address, sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=browser_path, args=QUIET_BROWSER)
            photograph_charts(browser.new_page(), address, images / "dashboard.png")
            photograph_incidents(browser.new_page(), address, images / "incidents.png")
            photograph_report(browser.new_page(), Path(directory, "guarded"), images / "report.png")
    with tempfile.TemporaryDirectory() as directory:
        recipe = ["+recipe=loss_spike", "trainer.log_every_n_steps=10", f"hydra.run.dir={directory}"]
        subprocess.run([sys.executable, DOCS.resolve().parent / "train.py", *recipe], check=True)
        with served(directory) as address, sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=browser_path, args=QUIET_BROWSER)
            photograph_rollback(browser.new_page(), address, images / "rollback.png")
    print(f"The screenshots are in {images}")


if __name__ == "__main__":
    main()
