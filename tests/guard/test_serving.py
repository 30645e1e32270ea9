"""A guard that is handed on, shared and served."""

import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from dfc import DfcError, Guard
from tests.support import approx_scores, blobs, picture, save, write_classes


def test_a_guard_holds_no_names_of_files_or_folders(program, tmp_path):
    for file in write_classes("ward7", each=40).rglob("*.png"):
        file.rename(file.with_name(f"patient{file.name}"))
    guard = Guard.fit("ward7", thumbnails=True, **program.filter)
    guard.update(write_classes("ward8", seed=1)).calibrate(write_classes("ward9", seed=2)).save("guard")
    stored = b"".join(file.read_bytes() for file in Path("guard").iterdir())
    private = ("patient", "ward7", "ward8", "ward9", tmp_path.name, str(program.shared))
    assert not [word for word in private if word.encode() in stored]


def test_of_two_updates_of_one_guard_neither_is_lost():
    random = np.random.default_rng(0)
    Guard.fit_features(*blobs(random, [60, 60], 6)).save("guard")
    one, other = (Guard.load("guard").update(*blobs(random, [0] * label + [20], 6)) for label in (2, 3))
    one.save("guard")
    one.save("guard")
    with pytest.raises(DfcError, match="changed by someone else"):
        other.save("guard")
    assert Guard.load("guard").classes == ["0", "1", "2"]


def test_a_guard_is_loaded_whole_while_it_is_being_replaced():
    guards = [Guard.fit_features(*blobs(np.random.default_rng(0), [60] * classes, 6)) for classes in (2, 3)]
    guards[0].save("guard")
    with ThreadPoolExecutor(1) as pool:
        saves = [pool.submit(guard.save, "guard") for guard in guards * 20]
        while not saves[-1].done():
            assert len(Guard.load("guard").classes) in (2, 3)
    assert not [done.exception() for done in saves if done.exception()]


def test_encoded_images_are_judged_as_their_files_are(finished_run):
    guard, file = Guard.load(finished_run), save(Path("a.png"), picture(1, np.random.default_rng(0)))
    content = file.read_bytes()
    assert {guard(one).score for one in (content, io.BytesIO(content), bytearray(content))} == {guard(file).score}
    assert guard(content[:40]).verdict == "unreadable"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_guard_that_has_used_threads_works_after_a_fork(finished_run):
    guard, images = Guard.load(finished_run, device="cpu"), np.stack([picture(1, np.random.default_rng(0))] * 64)
    threads, context = torch.get_num_threads(), multiprocessing.get_context("fork")
    torch.set_num_threads(2)
    try:
        expected, results = guard(images)[0], context.Queue()
        child = context.Process(target=lambda: results.put(guard(images)[0]), daemon=True)
        child.start()
        assert results.get(timeout=60).score == approx_scores(expected.score)
    finally:
        torch.set_num_threads(threads)


def test_a_run_without_a_guard_says_how_to_make_one(program):
    run = program.fit("--ood.save_guard=false", "--ood.detectors=[knn]")
    with pytest.raises(DfcError, match=r"has no guard.*--ood\.save_guard true"):
        Guard.load(run)
