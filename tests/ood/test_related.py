"""Finding related images in feature space, on rows whose true groups are known."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from dfc.ood import scenes
from dfc.ood.scenes import find_scenes, one_of_each, related_to


def subjects(count, width=96, seed=0):
    labels = np.arange(count) % 3
    return 6 * np.eye(width)[labels] + np.random.default_rng(seed).normal(size=(count, width)), labels


def frames_of(rows, frames, seed=1):
    """With the subject's own detail, and a light that moves a frame farther than two subjects lie apart."""
    random, repeated = np.random.default_rng(seed), rows.repeat(frames, axis=0)
    light = 3 * random.normal(size=(len(repeated), 1)) * np.ones(rows.shape[1])
    return repeated + light + random.normal(0, 0.4, repeated.shape)


def found(rows, labels):
    return find_scenes(torch.tensor(rows), labels, np.arange(len(rows)))


@pytest.mark.parametrize("width", [3, 8, 24, 96, 500])
@pytest.mark.parametrize("count", [12, 100, 600])
def test_independent_rows_stay_apart_in_any_number_of_dimensions(width, count):
    assert len(set(found(*subjects(count, width)))) >= 0.99 * count - 1


@pytest.mark.parametrize("frames", [2, 6, 30])
def test_the_frames_of_a_subject_are_one_scene_under_any_light(frames):
    rows, labels = subjects(120)
    truth = np.arange(120).repeat(frames)
    assert adjusted_rand_score(truth, found(frames_of(rows, frames), labels.repeat(frames))) > 0.9


def test_bursts_are_found_in_classes_that_are_smaller_than_the_neighbourhood():
    random, labels = np.random.default_rng(0), np.arange(90) // 3
    visits = random.normal(size=(30, 64))[labels] + random.normal(0, 0.5, (90, 64))
    frames = visits.repeat(8, axis=0) + random.normal(0, 0.1, (720, 64))
    assert adjusted_rand_score(np.arange(90).repeat(8), found(frames, labels.repeat(8))) > 0.95


def test_a_small_compact_class_is_not_one_scene():
    rows, labels = subjects(300)
    compact = 20 * np.eye(96)[9] + 0.3 * subjects(12, seed=2)[0]
    assert len(set(found(np.r_[rows, compact], np.r_[labels, [3] * 12])[300:])) >= 11


def test_given_links_are_kept_and_a_scene_is_named_by_its_first_row():
    rows, labels = subjects(60)
    rows[50] = rows[20]
    linked = np.r_[7, 7, np.arange(10, 68)]
    assert find_scenes(torch.tensor(rows), labels, linked)[[0, 1, 20, 50]].tolist() == [0, 0, 20, 20]
    assert len(one_of_each(linked)) == 59


def test_the_search_in_cells_finds_what_the_exact_one_does(monkeypatch):
    rows, labels = subjects(400)
    frames = frames_of(rows, 3)
    exact = found(frames, labels.repeat(3))
    monkeypatch.setattr(scenes, "_CELL", 40)
    assert adjusted_rand_score(exact, found(frames, labels.repeat(3))) > 0.9


def test_new_frames_of_known_subjects_are_told_from_new_subjects():
    (old, labels), new = subjects(200), subjects(60, seed=5)[0]
    known = torch.tensor(frames_of(old, 1))
    is_related = related_to(torch.tensor(frames_of(np.r_[old[:20], new], 1, seed=2)), known, labels)
    assert is_related[:20].mean() > 0.9 and is_related[20:].mean() < 0.05
    assert not related_to(torch.tensor(frames_of(new, 1, seed=3)), known, labels).any()


@pytest.mark.parametrize(("count", "frames"), [(1, 20), (2, 10), (12, 1), (60, 1)])
def test_a_common_step_does_not_make_new_subjects_known_ones(count, frames):
    old, labels = subjects(200)
    known = torch.tensor(frames_of(old, 1))
    for seed in range(1, 6):
        new = subjects(count, seed=seed)[0]
        assert not related_to(torch.tensor(frames_of(new, frames, seed=seed)) + 3, known, labels).any()


def test_chance_links_do_not_chain_large_given_groups():
    rows, labels = subjects(3000, width=12)
    assert len(set(find_scenes(torch.tensor(rows), labels, np.arange(3000) // 100))) == 30
