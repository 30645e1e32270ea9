"""Small changes raise no more alarms than unchanged images do, unless the user says that they are the defect."""

import numpy as np
import pytest
import torch
from PIL import Image

from dfc import Guard
from dfc.data.pixels.changes import SHIFTS, TOLERANCES, varied
from dfc.ood.damping import Damping
from tests.support import alarms, approx_scores, dfc, picture, write_classes


def fresh(change=lambda image: image, count=90):
    random = np.random.default_rng(9)
    return [change(Image.fromarray(picture(number % 3, random))) for number in range(count)]


def test_damping_is_the_inverse_square_root_of_the_changes_covariance():
    random = np.random.default_rng(0)
    originals = random.normal(size=(300, 6)) * [1, 2, 3, 4, 5, 6] + 7
    steps = random.normal(size=(300, 2)) @ random.normal(size=(2, 6))
    damping = Damping()
    damping.fit(torch.tensor(originals).float(), torch.tensor(originals + steps).float())
    centre, spread = originals.mean(axis=0), originals.std(axis=0)
    values, vectors = np.linalg.eigh(np.eye(6) + 2 * (steps / spread).T @ (steps / spread) / 300)
    expected = (originals - centre) / spread @ (vectors / np.sqrt(values)) @ vectors.T * spread + centre
    np.testing.assert_allclose(damping(torch.tensor(originals).float()), expected, atol=1e-3)


@pytest.mark.slow
def test_dimmer_light_is_tolerated_by_default_and_caught_if_it_is_the_defect(program, shared, passes, capsys):
    known = write_classes("known", each=100)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in program.filter.items()]
    strict = Guard.fit(known, tolerate="none", **program.filter)
    assert passes["test_vit"] == 300 and "Tolerates" not in strict.report_card
    passes.clear()
    Guard.fit(known, **program.filter).save("guard")
    assert passes["test_vit"] == 600
    dfc("guard", "fit", known, "--out=narrow", "--tolerate", "zoom", "blur", *flags)
    assert "Tolerates small changes of: blur, zoom." in capsys.readouterr().out

    guard, dimmed = Guard.load("guard"), fresh(SHIFTS["light"])
    assert alarms(strict, dimmed) > 0.9 and alarms(Guard.load("narrow"), dimmed) > 0.9
    assert alarms(guard, dimmed) < 0.7 and alarms(guard, fresh()) < 0.15
    assert alarms(guard, shared / "noise") == alarms(guard, shared / "shapes/class4") == 1
    taught = guard.update(write_classes("more", classes=4, each=25, seed=3))
    assert alarms(taught, dimmed) < 0.7 and "Tolerates small changes of: light, blur," in taught.report_card
    assert [one.score for one in guard(dimmed[:5])] == approx_scores([guard(one).score for one in dimmed[:5]])


def test_a_runs_guard_tolerates_changes_too(finished_run):
    assert "Tolerates small changes of: light, blur," in Guard.load(finished_run).report_card


@pytest.mark.parametrize("names", [["none", "blur"], ["ligth"]])
def test_a_change_that_has_no_name_is_refused(refused, names):
    message = refused("guard", "fit", write_classes("known", each=2), "--out=guard", "--tolerate", *names)
    assert "or `none` alone" in message and (names != ["ligth"] or "mean light?" in message)


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (33, 32)])
def test_every_change_keeps_an_images_size(size):
    random = np.random.default_rng(0)
    image = Image.fromarray(random.integers(0, 256, (*size[::-1], 3), dtype=np.uint8))
    copies = [*(change(image) for change in SHIFTS.values()), *(varied(image, TOLERANCES, random) for _ in range(40))]
    assert {(copy.size, copy.mode) for copy in copies} == {(size, "RGB")}
    assert all(change(image) == change(image) for change in SHIFTS.values()) and varied(image, (), random) == image
