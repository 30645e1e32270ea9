import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dfc.data.readers.user_data import read_user_data
from dfc.data.splits.stratified import split_collection
from tests.support import dfc, picture, save, table, write_classes

NAMES = ["007", "NA", "café au lait", "猫"]


def described(path, **options):
    collection = read_user_data(path, **options)
    parts = split_collection(collection, 0).parts
    return list(zip(collection.images.names, collection.labels, parts, strict=True))


def write_odd(path, pixels, number):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.fromarray(pixels)
    suffix, image, options = [
        (".JPG", image, {"format": "PNG"}),
        (".jfif", image, {"format": "JPEG"}),
        (".webp", image, {"lossless": True}),
        (".jpg", image, {"format": "GIF"}),
        (".png", image.convert("CMYK"), {"format": "JPEG"}),
        (".bmp", image, {"format": "MPO"}),
        (".PNG", image.convert("RGBA"), {"format": "PNG"}),
        (".png", image.quantize(64), {"transparency": 70}),
        (".tif", Image.fromarray(pixels[..., 0].astype(np.uint16) * 257), {}),
        (".jpeg", image.rotate(90), {"exif": exif}),
        (".jpg", image.convert("L").resize((57, 21)), {}),
        (".jpe", image.resize((200, 200)), {"format": "JPEG"}),
    ][number % 12]
    file = save(path.with_suffix(suffix), image, **options)
    if suffix == ".jpe":
        file.write_bytes(file.read_bytes()[:-5])
    return file


@pytest.mark.slow
def test_a_folder_with_every_oddity_equals_its_clean_twin(program, capsys):
    random, odd_root = np.random.default_rng(0), Path("odd/My Data/My Data")
    for split, spelled, each in [("train", "TRAIN", 24), ("test", "Test", 4)]:
        for label, name in enumerate(NAMES):
            clean, odd = Path("clean", split, name), odd_root / spelled / unicodedata.normalize("NFD", name)
            for number in range(0 if (split, label) == ("test", 1) else each):  # one class has no test image
                pixels = picture(label, random)
                for file in save(clean / f"{number:02}.png", pixels), write_odd(odd / f"{number:02}", pixels, number):
                    if number == 3:
                        shutil.copy(file, file.with_stem("copy"))
                save(odd / ".ipynb_checkpoints" / f"{number:02}.png", pixels)
    for junk in (".DS_Store", "007/._00.JPG", "007/Thumbs.db", "007/notes", "NA/broken.jpg", "__MACOSX/007/x.png"):
        (odd_root / "TRAIN" / junk).parent.mkdir(parents=True, exist_ok=True)
        (odd_root / "TRAIN" / junk).write_bytes(b"not an image")

    flags = ["--data.held_out_classes=[]", "--ood.enabled=false"]
    clean, odd = (
        (program.fit(f"--data.path={path}", *flags) / "splits.csv").read_text().splitlines()[1:]
        for path in ("clean", "odd")
    )
    assert "Skipped 1 file(s):\n  My Data/My Data/TRAIN/NA/broken.jpg" in capsys.readouterr().err

    def without_spelling(rows):
        cells = [row.lower().removeprefix("my data/my data/").split(",") for row in rows]
        return sorted((str(Path(sample).with_suffix("")), label, split) for sample, label, split, *_ in cells)

    assert without_spelling(odd) == without_spelling(clean)
    assert {row.split(",")[1] for row in odd} == set(NAMES)


@pytest.fixture
def rows():
    write_classes("images", names=NAMES)
    return [(f"images/{name}/{number:03}.png", name) for name in NAMES for number in range(12)]


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: text.replace(",", "\t"),
        lambda text: ",\n" + text.replace("\n", "\n,\n\n"),
        lambda text: text.replace("/", "\\"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: 'Images, week 12, as of "today\nID;17\n\n' + text.replace(",", ";"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("file,label", '"File Name", LABEL '),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: "\n".join([text.split("\n")[0], *reversed(text.split("\n")[1:])]),
    ],
)
def test_a_csv_as_a_spreadsheet_saves_it(rows, as_saved):
    text = "file,label\n" + "".join(f"{file},{label}\n" for file, label in rows)
    Path("clean.csv").write_text(text)
    Path("saved.csv").write_bytes(as_saved(text).encode())
    assert described("saved.csv") == described("clean.csv")
    assert [row[:2] for row in described("saved.csv")] == sorted(rows)


def test_groups_from_a_column_or_a_pattern_stay_whole(rows):
    Path("a.csv").write_text("file,label,Patient\n" + "".join(f"{f},{label},p{f[-7:-4]}\n" for f, label in rows))
    by_column = described("a.csv", group_column="patient")
    assert by_column == described("a.csv", group_pattern=r"(\d+)\.png")
    assert len({(name[-7:], part) for name, _, part in by_column}) == 12
    assert len({part for *_, part in by_column}) == 4


def test_an_openood_list_brings_its_siblings(rows):
    for split, part in {"train": rows[::2], "test": rows[1::2]}.items():
        Path(f"{split}_x.txt").write_text("".join(f"{file} {NAMES.index(label)}\r\n" for file, label in part))
    found = described("train_x.txt")
    assert [(name, label) for name, label, part in found if part == "test"] == sorted(
        (file, str(NAMES.index(label))) for file, label in rows[1::2]
    )


def test_a_medmnist_file_keeps_its_splits(program):
    random, arrays = np.random.default_rng(0), {}
    for split, count in {"train": 40, "val": 6, "test": 8}.items():
        arrays[f"{split}_labels"] = np.arange(count)[:, None] % 2
        arrays[f"{split}_images"] = np.stack([picture(number % 2, random)[..., 0] for number in range(count)])
    np.savez("scans.npz", **arrays)
    run = program.fit("--data.path=scans.npz", "--data.held_out_classes=[]")
    assert table(run, "splits")["split"].tolist()[40:] == ["val"] * 6 + ["test"] * 8


def test_check_reports_without_training(capsys):
    write_classes("images", each=30)
    shutil.copy("images/class0/000.png", "images/class1/copy.png")
    Path("images/class2/bad.png").touch()
    dfc("data", "check", "images")
    report = capsys.readouterr().out
    for finding in ("91 images in 3 classes", "class2/bad.png", "1 have two labels", "no guard", "Ready to train"):
        assert finding in report


@pytest.mark.parametrize(
    ("make", "path", "message"),
    [
        (lambda: Path("x").mkdir(), "x", "holds no images"),
        (lambda: None, "x", "does not exist"),
        (lambda: write_classes("x", classes=1), "x", "at least two classes"),
        (lambda: write_classes("x"), "x/class0", "no class folders"),
        (lambda: write_classes("x", each=2), "x", "Too few images for the splits"),
        (lambda: write_classes("x"), "x", "K = 50 needs more than 50"),
        (lambda: Path("x.csv").write_text("a.png,b\nfile,label\nb.png,b\n"), "x.csv", "above the header"),
        (lambda: Path("x.csv").write_text("file,label\na.png,b\na.png,c\n"), "x.csv", "Multi-label"),
        (lambda: Path("x.csv").write_text("file,label\na.png,b\n"), "x.csv", "image_root"),
        (lambda: Path("x.csv").write_bytes("file,label\né.png,b".encode("utf-16-le")), "x.csv", "UTF-8"),
        (lambda: Path("x.xlsx").write_text("file,label"), "x.xlsx", "not an Excel workbook"),
        (lambda: Path("x.jsonl").write_text('{"file": "a.png"}\n[1]'), "x.jsonl", "line 2"),
        (lambda: Path("x.txt").write_text("a.png cat\n"), "x.txt", "line 1"),
        (lambda: np.savez("x.npz", train_images=np.zeros((2, 8, 8)), train_labels=np.eye(2)), "x.npz", "multi-label"),
        (lambda: np.savez("x.npz", train_images=np.zeros((1, 8, 8, 13)), train_labels=[0]), "x.npz", "multi-band"),
    ],
)
def test_each_fault_is_named(make, path, message, refused):
    make()
    assert message in refused("data", "check", path)
