"""The review page, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from selenium.webdriver import Keys

import dfc as package
from tests.browser import SAVED
from tests.support import alarms, dfc, picture, save, write_classes

pytestmark = [pytest.mark.browser, pytest.mark.slow]
NASTY = "<img src=x onerror=document.title=1>\"'&"


@pytest.fixture
def guard(program):
    known = write_classes("known", each=70, names=["red", NASTY, "=blue"])
    package.Guard.fit(known, device="cpu", **program.filter).save("guard")


def write_batch(known_each, new):
    write_classes("batch", each=known_each, seed=1)
    random = np.random.default_rng(2)
    for number in range(new):
        save(Path(f"batch/new/{NASTY}, {number:04}.png"), picture(4, random))


@pytest.mark.parametrize("width", [1200, 390])
def test_from_a_discovery_to_a_taught_guard_by_keyboard(guard, browser, width):
    write_batch(25, 30)
    dfc("guard", "discover", "guard", "batch")
    text = browser.open("discovery/index.html", width)
    assert NASTY in text and browser.driver.title == "Candidate classes" and "Where it is unusual" in text
    assert all(fact in text for fact in ("Guard\nguard", "Images\nbatch", "Date"))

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

    dfc("guard", "update", "guard", SAVED, "--out=taught")
    taught = package.Guard.load("taught")
    assert taught.classes[3:] == ['=cyan, "pale"']
    assert taught(picture(4, np.random.default_rng(9))).label == '=cyan, "pale"'


def test_an_audit_saves_the_whole_set_with_its_corrections(browser, program):
    write_classes("images", each=40)
    shutil.move("images/class0/000.png", "images/class2/stray.png")
    save(Path("images/class0/dead.png"), np.zeros((32, 32, 3), np.uint8))
    package.audit("images", "audit", **program.filter)
    assert "It is labelled “class2”, but looks like “class0”" in browser.open("audit/index.html", 360)
    browser.control("dead.png", "out").click()
    browser.control("stray.png", "class").send_keys("class0")
    assert browser.save()["label"].value_counts().to_dict() == {"class0": 40, "class1": 40, "class2": 40}
    assert package.audit(SAVED, **program.filter).empty

    browser.value("localStorage.clear()")
    browser.open("audit/index.html")
    browser.load(SAVED)
    assert browser.status() == "1 labelled, 1 left out."
    browser.control("dead.png", "out").click()
    assert len(browser.save()) == 121

    Path("moved").mkdir()
    shutil.move("images", "moved")
    assert len(package.audit(SAVED, image_root="moved", **program.filter)) == 1


def test_a_flat_folder_is_cleaned_fitted_and_taught_from_its_pages(browser, program):
    flat = write_classes("flat", classes=1, each=110) / "class0"
    save(flat / "dead.png", np.zeros((32, 32, 3), np.uint8))
    package.audit(flat.absolute(), "audit", **program.filter)
    assert "Blank frames: 1" in browser.open("audit/index.html", 390) and not browser.find(".class")
    browser.find(".whole .out")[0].click()
    assert set(browser.save()["path"]) == {f"class0/{number:03}.png" for number in range(110)}
    guard = package.Guard.fit(SAVED, device="cpu", **program.filter)
    guard.save("guard")
    assert guard.classes == []

    write_batch(0, 30)
    dfc("guard", "score", "guard", "batch", "--html")
    assert "Accept all" in browser.open("verdicts.html", 390)
    browser.find(".whole .class")[0].click()
    assert len(browser.save()) == 30
    fresh = [picture(4, np.random.default_rng(seed)) for seed in range(9, 49)]
    assert alarms(guard, fresh) == 1 and alarms(guard.update(SAVED), fresh) < 0.3


def test_images_that_share_a_scene_are_named_and_each_can_be_left_out(guard, browser):
    for name in "abc":
        save(Path(f"batch/{name}.png"), picture(4, np.random.default_rng(0)))
    dfc("guard", "score", "guard", "batch", "--html")
    text = browser.open("verdicts.html", 390)
    assert len(browser.find("article")) == 1 and all(f"batch/{name}.png" in text for name in "abc")
    browser.find("article .class")[0].send_keys("cyan")
    browser.control("a.png", "out").click()
    assert browser.save()[["path", "label"]].values.tolist() == [["batch/b.png", "cyan"], ["batch/c.png", "cyan"]]


def test_a_review_is_resumed_after_a_reload_or_from_its_saved_table(guard, browser):
    random = np.random.default_rng(0)
    for name in "abc":
        save(Path(f"=batch/{name}.png"), picture(4, random))
    dfc("guard", "score", "guard", "=batch", "--html")
    browser.open("verdicts.html")
    browser.control("a.png", "class").send_keys('=cyan, "pale"')
    browser.save()
    browser.open("verdicts.html")
    assert browser.control("a.png", "class").get_property("value") == '=cyan, "pale"'

    browser.control("b.png", "class").send_keys("Rde")
    (hint,) = browser.find(".hint button")
    assert hint.text == "Did you mean “red”?"
    hint.click()
    labels = {"'=batch/a.png": '\'=cyan, "pale"', "'=batch/b.png": "red"}
    assert not browser.find(".hint button") and dict(browser.save()[["path", "label"]].values) == labels

    Path("=batch/b.png").unlink()  # another page, which has no card for one of the saved rows
    dfc("guard", "score", "guard", "=batch", "--html")
    browser.open("verdicts.html")
    assert browser.status() == "Nothing is marked."
    browser.load("verdicts.csv")
    assert "nothing was loaded" in browser.status()
    browser.load(SAVED)
    browser.control("c.png", "class").send_keys("red")
    assert dict(browser.save()[["path", "label"]].values) == labels | {"'=batch/c.png": "red"}


def test_a_loaded_review_keeps_its_group_its_rejects_and_what_was_left_out(guard, browser):
    write_batch(25, 30)
    dfc("guard", "discover", "guard", "batch")
    browser.open("discovery/index.html", 390)
    name = "a class whose name is a good deal longer than most"
    (field, *_), files = browser.find(".whole .class"), browser.find("#section1 [data-file]")
    field.send_keys(name[:30])
    assert field.get_property("scrollWidth") <= field.get_property("clientWidth")
    files[0].find_element("css selector", ".out").click()
    files[1].find_element("css selector", ".reject").click()
    status = f"{len(files) - 2} labelled, 1 rejected, 1 left out."
    assert browser.status() == status and len(browser.save()) == len(files) - 1

    browser.value("localStorage.clear()")
    browser.open("discovery/index.html")
    browser.load(SAVED)
    assert browser.status() == status
    browser.find("#undo")[0].click()
    assert browser.status() == "Nothing is marked."
    browser.load(SAVED)
    browser.find(".whole .class")[0].send_keys(name[30:])
    assert browser.save()["label"].value_counts().to_dict() == {name: len(files) - 2, "dfc:reject": 1}
    card = package.Guard.load("guard").update(SAVED).report_card
    assert name in card and "the 1 rejected" in card

    browser.find(".whole .class")[0].send_keys("!")
    browser.load(SAVED)
    assert f"{len(files) - 2} image(s) have another mark in that file" in browser.status()


def test_an_older_table_drops_no_image_that_was_added_since(browser, program):
    write_classes("images", each=40)
    for name, level in (("a", 0), ("b", 90), ("c", 200)):
        save(Path(f"images/class0/{name}.png"), np.full((32, 32, 3), level, np.uint8))
    package.audit("images", "audit", **program.filter)
    browser.open("audit/index.html")
    browser.find(".whole .out")[0].click()
    browser.control("b.png", "out").click()  # kept out of "Leave out all"
    assert browser.status() == "0 labelled, 2 left out." and len(browser.save()) == 121

    write_classes("images", each=5, seed=4, names=["class0", "class1"], suffix="bmp")
    save(Path("images/class1/d.png"), np.full((32, 32, 3), 255, np.uint8))
    package.audit("images", "audit", **program.filter)
    browser.open("audit/index.html")
    browser.load(SAVED)
    assert browser.status() == "0 labelled, 2 left out. 11 image(s) are not in that file, and stay in the set."
    assert len(browser.save()) == 132


def test_the_score_page_counts_by_kind_and_shows_the_image_that_it_names(guard, browser):
    write_classes("batch/1", each=100, seed=1)
    random = np.random.default_rng(0)
    for number in range(90):
        save(Path(f"batch/2/{number:02}.png"), picture(number % 3, random)[::-1])
    dfc("guard", "score", "guard", "batch", "--html")
    text, counts = browser.open("verdicts.html", 390), pd.read_csv("verdicts.csv")["verdict"].value_counts()
    assert f"{counts.get('unknown_class', 0)} are of an unknown class, and {counts.get('out_of_domain', 0)} are" in text
    (shown,) = browser.find("header .picture")
    assert f"({shown.get_attribute('data-name')}), most of the latest" in text


def test_the_evaluation_page_fits_a_phone_and_shows_intervals_and_the_softmax_catch(run, browser):
    write_classes("labelled", each=15, seed=7, names=["class0", "class1", "class2", "class3", "a_long_name_" * 5])
    dfc("guard", "evaluate", run, Path("labelled").absolute())
    text = browser.open("guard_evaluation/index.html", 390)
    assert all(words in text for words in ("Guard\ncopy", "Images\nlabelled", "--false-alarm-rate 0.1"))
    assert browser.value("Math.min(...[...document.querySelectorAll('svg text')].map(t => t.getBBox().height))") > 11
    known, unknown = pd.read_csv("guard_evaluation/evaluation.csv").query("rate == 0.05").drop_duplicates("kind").iloc
    assert [cell.text for cell in browser.find("#rates .main td")] == [
        *(f"{row.alarms:.1f}%\n{row.alarms_low:.0f} to {row.alarms_high:.0f}" for row in (known, unknown)),
        *(f"{row.softmax_alarms:.1f}%" for row in (known, unknown)),
    ]
    dfc("guard", "evaluate", run)
    assert "Class left out" in browser.open("guard_evaluation/index.html", 390)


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
    assert "more have no card" in browser.open("discovery/index.html")
    browser.find(".whole .class")[0].send_keys("cyan")
    group = pd.read_csv("discovery/discover.csv").query("group == 1")["path"]
    assert {f"batch/{path}" for path in browser.save()["path"]} == set(group)
