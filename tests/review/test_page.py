"""The review page, in a real browser."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

import dfc as package
from tests.support import dfc, picture, save, wait_for, write_classes

pytestmark = [pytest.mark.browser, pytest.mark.slow]
NASTY = "<img src=x onerror=document.title=1>\"'&"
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
        return pd.read_csv("labels.csv")


@pytest.fixture(scope="module")
def browser():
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


@pytest.fixture
def guard(program):
    known = write_classes("known", each=70, names=["red", NASTY, "=blue"])
    package.Guard.fit(known, device="cpu", **program.filter).save("guard")


def write_batch(known_each, new):
    write_classes("batch", each=known_each, seed=1)
    random = np.random.default_rng(2)
    for number in range(new):
        save(Path(f"batch/new/{NASTY}, {number:04}.png"), picture(4, random))


@pytest.mark.parametrize("width", [1200, 360])
def test_from_a_discovery_to_a_taught_guard_by_keyboard(guard, browser, width):
    write_batch(25, 30)
    dfc("guard", "discover", "guard", "batch")
    text = browser.open("discovery/index.html", width)
    assert NASTY in text and browser.driver.title == "Candidate classes" and "Where it is unusual" in text
    assert all(fact in text for fact in (str(Path("guard").absolute()), str(Path("batch").absolute()), "Date"))

    browser.tab_to(".whole .class")
    browser.press('=cyan, "pale"')
    browser.tab_to("article .picture")
    browser.press(Keys.ENTER)
    (enlarged,) = browser.find("dialog[open] img")
    assert enlarged.size["width"] > 2 * browser.find("article img")[0].size["width"]
    browser.press(Keys.ESCAPE)
    assert not browser.find("dialog[open]")
    browser.tab_to("article .out")
    browser.press(Keys.SPACE)
    browser.tab_to("article .class")
    browser.press("=blue")
    assert browser.find("#status")[0].text == "29 labelled, 1 left out."
    browser.tab_to('[href="#save"]')
    browser.press(Keys.ENTER, Keys.ENTER)
    assert browser.saved()["label"].value_counts().to_dict() == {'\'=cyan, "pale"': 28, "'=blue": 1}

    Path("downloads").mkdir()
    dfc("guard", "update", "guard", shutil.move("labels.csv", "downloads"), "--out=taught")
    taught = package.Guard.load("taught")
    assert taught.classes[3:] == ['=cyan, "pale"']
    assert taught(picture(4, np.random.default_rng(9))).label == '=cyan, "pale"'


def test_an_audit_saves_the_whole_set_with_its_corrections(browser, program):
    write_classes("images", each=40)
    shutil.move("images/class0/000.png", "images/class2/stray.png")
    save(Path("images/class0/dead.png"), np.zeros((32, 32, 3), np.uint8))
    package.audit("images", "audit", **program.filter)
    assert "It is labelled “class2”, but looks like “class0”" in browser.open("audit/index.html", 360)
    browser.find("#section1 article .out")[0].click()
    browser.find("#section2 article .class")[0].send_keys("class0")
    browser.find("#save")[0].click()
    assert browser.saved()["label"].value_counts().to_dict() == {"class0": 40, "class1": 40, "class2": 40}
    assert package.audit("labels.csv", **program.filter).empty


def test_no_alarms(guard, browser):
    dfc("guard", "score", "guard", "known/red/000.png", "--html", "--false-alarm-rate=0.025")
    assert "There are no alarms." in browser.open("verdicts.html", 360) and not browser.find("#save")


def test_ten_thousand_images(guard, browser):
    write_batch(3000, 1000)
    dfc("guard", "score", "guard", "batch", "--html")
    assert "of 10,000 images raised an alarm" in browser.open("verdicts.html", 360)
    assert len(browser.find("article")) == 200 and Path("verdicts.html").stat().st_size < 5e6
    browser.find("#save")[0].click()
    assert "nothing to save" in browser.find("#status")[0].text

    dfc("guard", "discover", "guard", "batch/new", *sorted(Path("batch/class0").iterdir())[:500])
    assert "more are not shown" in browser.open("discovery/index.html")
    browser.find(".whole .class")[0].send_keys("cyan")
    browser.find("#save")[0].click()
    assert set(browser.saved()["path"]) == {
        str(Path(path).absolute()) for path in pd.read_csv("discovery/discover.csv").query("group == 1")["path"]
    }
