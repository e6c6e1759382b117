"""Headless Chromium, kept off the network."""

import base64
import shutil
from contextlib import contextmanager

from selenium import webdriver

PROGRAMS = "chromium", "chromedriver"


def is_installed():
    return all(map(shutil.which, PROGRAMS))


class Browser:
    def __init__(self, driver):
        self._driver = driver

    def open(self, path, width=1000, scale=1, scheme="light"):
        command = self._driver.execute_cdp_cmd
        metrics = {"width": width, "height": 800, "deviceScaleFactor": scale, "mobile": False}
        command("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        command("Emulation.setEmulatedMedia", {"features": features})
        self._driver.get(path.resolve().as_uri())

    def evaluate(self, expression):
        return self._driver.execute_script(f"return {expression}")

    def each(self, selector, expression="e.textContent.trim()"):
        """`expression` for each element `e` that matches."""
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => {expression})")

    def complaints(self):
        """What the page's console got since the last call, such as a refused request."""
        return [entry["message"] for entry in self._driver.get_log("browser")]

    def screenshot(self, height=None):
        """A PNG of the whole page, or of its top."""
        width, whole = self.evaluate("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height or whole, "scale": 1}
        shot = self._driver.execute_cdp_cmd(
            "Page.captureScreenshot", {"clip": clip, "captureBeyondViewport": True}
        )
        return base64.b64decode(shot["data"])


@contextmanager
def chromium():
    program, driver_program = map(shutil.which, PROGRAMS)
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for argument in (
        "--headless",
        "--no-sandbox",  # it cannot start as root or in most containers
        "--disable-dev-shm-usage",
        "--disable-gpu",
        "--disable-lcd-text",
        "--hide-scrollbars",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
    ):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
        yield Browser(driver)
