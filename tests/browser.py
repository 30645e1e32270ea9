"""Headless Chromium, for the tests of pages."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from tests.support import wait_for

SAVED = Path("downloads/labels.csv")
OFFLINE = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, file, width=1200):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.execute_cdp_cmd(
            "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(Path.cwd())}
        )
        self.driver.get(Path(file).absolute().as_uri())
        assert self.value("document.documentElement.scrollWidth") <= width
        assert not self.driver.get_log("browser") and not self.value("performance.getEntriesByType('resource').length")
        assert not self.find("[title]")  # nothing is shown by hovering alone
        return self.value("document.body.innerText")

    def value(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def find(self, selector):
        return self.driver.find_elements("css selector", selector)

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def tab_to(self, selector):
        for _ in range(300):
            self.press(Keys.TAB)
            if self.value(f"document.activeElement.matches({selector!r})"):
                return
        raise AssertionError(f"the keyboard does not reach {selector}")

    def saved(self):
        wait_for(Path("labels.csv").exists, 20)
        Path("downloads").mkdir(exist_ok=True)  # not where the images are
        Path("labels.csv").replace(SAVED)
        assert Path.cwd().name not in SAVED.read_text()
        return pd.read_csv(SAVED)

    def save(self):
        self.find("#save")[0].click()
        return self.saved()

    def control(self, file, kind):
        return self.find(f'[data-file$="/{file}"] .{kind}')[0]

    def load(self, file):
        before = self.status()
        self.find("#file")[0].send_keys(str(Path(file).absolute()))
        wait_for(lambda: self.status() != before, 20)

    def status(self):
        return self.find("#status")[0].text


@contextmanager
def chromium():
    binary = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
    if binary is None or shutil.which("chromedriver") is None:
        pytest.skip("no Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*OFFLINE.split(), "disable-sync", *(["no-sandbox"] if is_root else [])]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Browser(driver)
