"""What the alarms page and the monitor's summary say, read without a browser."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dfc import Guard
from dfc.review.page import ImageRoots
from tests.support import dfc, picture, save, write_classes, write_noise

DIAGNOSES = ("may be frozen", "source has changed", "Only part of the batch", "may have failed", "foreign ones")


@pytest.fixture(scope="module")
def guard(program, shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "my guard"
    Guard.fit(shared / "shapes", device="cpu", **program.filter).save(folder)
    return folder


def test_every_alarm_is_on_the_page_once_with_the_worst_first_and_no_absolute_path(guard, tmp_path):
    batch, random = write_noise(write_classes(tmp_path / "batch", each=4, seed=1), 6), np.random.default_rng(2)
    for number in range(8):
        save(batch / f"new/{number}.png", picture(5, random))
    for name in "abc":
        save(batch / f"scene/{name}.png", picture(5, np.random.default_rng(3)))
    save(batch / "zero/dead.png", np.zeros((32, 32, 3), np.uint8))
    (batch / "empty.png").touch()
    (batch / "link.png").symlink_to(tmp_path / "private folder/gone.png")
    dfc("guard", "score", guard, batch, "--html")

    alarms = pd.read_csv("verdicts.csv").query("verdict != 'known'")
    alarms.index = [Path(path).relative_to(tmp_path).as_posix() for path in alarms["path"]]
    page = Path("verdicts.html").read_text()
    assert f"{len(alarms) - 2} of 30 images raised an alarm" in page and "2 more files could not be read" in page
    assert sum(map(int, re.findall(r"<h2>.*: (\d+) images?</h2>", page))) == len(alarms)
    assert f"There are {page.count('<article')} cards for {len(alarms)} images" in page
    assert sorted(re.findall(r'data-file="\w+/(.*?)"', page)) == sorted(alarms.dropna(subset="score").index)

    sections = [re.findall(r"</b> (.*)</h3>", section) for section in page.split("<section")[1:]]
    assert "The worst alarms come first" in page and sections[0].pop(0) == "batch/zero/dead.png"
    assert sections.pop() == ["batch/empty.png", "batch/link.png"]
    for cards in [*sections, [section[0] for section in sections[1:]]]:
        assert alarms.loc[cards, "score"].is_monotonic_decreasing

    dfc("guard", "discover", guard, batch)
    dfc("guard", "evaluate", guard, write_classes(tmp_path / "labelled", seed=2))
    for name in ("verdicts.html", "discovery/index.html", "guard_evaluation/index.html"):
        page = Path(name).read_text()
        assert tmp_path.name not in page and "private" not in page and "<dd>my guard</dd>" in page


def test_folders_with_no_common_parent_each_start_their_own_names():
    roots = ImageRoots([Path("/mnt/camera/monday"), Path("/home/me/tuesday")])
    assert roots.picture(Path("/home/me/tuesday/a.png")).name == "tuesday/a.png"
    assert roots.shorten("By image 3 (/mnt/camera/monday/b.png), 1/2 differ") == "By image 3 (monday/b.png), 1/2 differ"


def test_frames_of_a_video_are_shown_and_take_no_mark(guard):
    av, random = pytest.importorskip("av"), np.random.default_rng(0)
    with av.open("clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", width=32, height=32)
        frames = [av.VideoFrame.from_ndarray(picture(5, random), "rgb24") for _ in range(2)]
        video.mux([packet for frame in [*frames, None] for packet in stream.encode(frame)])
    dfc("guard", "score", guard, "clip.mp4", "--html")
    page = Path("verdicts.html").read_text()
    assert "Enlarge: This image, clip.mp4#" in page and "data-file=" not in page


@pytest.mark.parametrize("diagnosis", [*DIAGNOSES[:3], DIAGNOSES[4], None])
def test_the_summary_gives_one_diagnosis(diagnosis):
    random = np.random.default_rng(0)
    centres = random.normal(0, 1, (4, 64))

    def draw(labels):
        return centres[labels] + random.normal(0, 1, (len(labels), 64))

    labels = np.arange(600) % 3
    monitor = Guard.fit_features(draw(labels), labels).monitor()
    streams = {
        DIAGNOSES[0]: np.r_[draw(labels), draw([0]).repeat(30, axis=0)],
        DIAGNOSES[1]: draw(labels) + 0.8,
        DIAGNOSES[2]: np.r_[draw(labels), draw([3] * 120)],  # many alarms, a long run of them, and drift
        DIAGNOSES[4]: random.permutation(np.r_[draw(labels), draw([3] * 120)]),
    }
    monitor(streams.get(diagnosis, draw(labels)))
    assert [words for words in DIAGNOSES if words in monitor.summary] == ([diagnosis] if diagnosis else [])
    assert ("no more than chance" in monitor.summary) == (diagnosis is None)
