import io
import json
import os
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from dfc.data.readers.user_data import read_user_data
from dfc.errors import DfcError
from tests.support import dfc, save, write_classes

ROWS = [("0.png", "cat"), ("1.png", "dog"), ("2.png", "cat")]


def write(*files):
    for number, file in enumerate(files):
        save(Path(file), np.full((4, 4), number, np.uint8))


def read_table(text, name="t.csv"):
    Path(name).write_text(text)
    collection = read_user_data(name)
    return list(zip(collection.images.names, collection.labels, strict=True))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        *[("seg_train/seg_train", "seg_test/seg_test"), ("training_set", "test_set"), ("train", "test1")],
        *[("Train Images", "TestData"), ("train2017", "test2017")],
    ],
)
def test_splits_under_other_names(train, test):
    write(f"x/{train}/cat/0.png", f"x/{train}/dog/0.png", f"x/{test}/cat/0.png", "x/seg_pred/0.png")
    collection = read_user_data("x")
    found = sorted(zip(collection.given_splits, collection.labels, strict=True))
    assert found == [("test", "cat"), ("train", "cat"), ("train", "dog")]
    assert list(collection.skipped) == ["seg_pred/0.png"]


@pytest.mark.parametrize("names", [["car", "train"], ["bullet_train", "test_tube"], ["bus", "car", "test", "train"]])
def test_classes_that_sound_like_splits(names):
    write(*(f"x/{name}/0.png" for name in names))
    assert read_user_data("x").classes == names


def test_flat_splits_are_never_classes():
    write("x/train/0.png", "x/test/0.png")
    with pytest.raises(DfcError, match="no class folders"):
        read_user_data("x")
    assert read_user_data("x", flat_label="").labels.tolist() == ["", ""]
    Path("x/labels.csv").touch()
    with pytest.raises(DfcError, match=r"labels\.csv"):
        read_user_data("x", flat_label="")


def test_what_gives_no_image_is_named():
    write("x/cat/0.png", "x/dog/0.png")
    Path("x/owl").mkdir()
    for link, target in {"x/fox": "gone", "x/hen": "hen", "x/cat/up": "../..", "x/cat/b.png": "b.png"}.items():
        Path(link).symlink_to(target)
    os.mkfifo("x/dog/pipe.png")
    collection = read_user_data("x")
    assert collection.images.names.tolist() == ["cat/0.png", "dog/0.png"]
    assert set(collection.skipped) == {"fox", "hen", "owl", "cat/b.png", "dog/pipe.png"}
    assert "broken link to gone" in collection.skipped["fox"]


def test_links_between_classes_do_not_mix_them():
    write("x/cat/0.png", "x/dog/0.png")
    Path("x/cat/other").symlink_to("../dog")
    Path("x/dog/other").symlink_to("../cat")
    with pytest.raises(DfcError, match="loop of links"):
        read_user_data("x")


@pytest.mark.parametrize(
    "text",
    [
        "id,breed\n0,cat\n1,dog\n2,cat\n",
        "filename, cat, dog\n0.png, 1, 0\n1.png, 0, 1\n2.png, 1, 0\n3.png, 0, 0\n",
        "choice,id,image\n" + "".join(f"{label},7,/data/upload/3/0a1b2c3d-{file}\n" for file, label in ROWS),
        "choice,id,image\n" + "".join(f"{label},7,/data/local-files/?d={file}\n" for file, label in ROWS),
        'file,label,note\n0.png,cat,"one line,\nand, then, more"\n1.png,dog,5" wide\n2.png,cat,"open\n',
        "file,label\n0.png,cat\nfile,label\n1.png,dog\n2.png,cat\n",
    ],
)
def test_tables_as_tools_write_them(text):
    write(*(f"train/{file}" for file, _ in ROWS))
    assert read_table(text) == ROWS


@pytest.mark.parametrize(
    ("encoding", "label"),
    [("cp1252", "ÉÈ – 5 µm"), ("cp1252", "é"), ("utf-16", "猫"), ("utf-8", "猫"), ("utf-8-sig", "Ã")],
)
def test_a_table_in_each_encoding(encoding, label):
    write("0.png", "1.png")
    Path("t.csv").write_bytes(("file,label\r\n" + f"0.png,{label}\r\n1.png,犬\r\n" * 100).encode(encoding, "replace"))
    assert read_user_data("t.csv").labels[0] == label


def test_a_workbook_gives_what_its_csv_gives():
    write("0.png", "1.png", "2.png")
    book = openpyxl.Workbook()
    book.active.append(["Notes", "on the images"])
    sheet = book.create_sheet("Labels")
    for row in [["Week 12"], [], [None, "ID", "Label"], [None, 0, 7], [], [None, 1.0, "007"], [None, "2", " né "]]:
        sheet.append(row)
    book.save("t.xlsx")
    assert read_user_data("t.xlsx").labels.tolist() == ["7", "007", "né"]
    book.copy_worksheet(sheet)
    book.save("t.xlsx")
    with pytest.raises(DfcError, match="several sheets"):
        read_user_data("t.xlsx")


@pytest.mark.parametrize("is_in_splits", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_hugging_face_folder_is_labelled_by_its_metadata(suffix, is_in_splits):
    labels = {"train/part0/0.png": "cat", "train/part0/1.png": "dog", "test/2.png": "cat", "test/3.png": -1}
    write(*(f"x/{file}" for file in [*labels, "train/unlisted.png"]))
    for folder in ["train/", "test/"] if is_in_splits else [""]:
        rows = [(file.removeprefix(folder), label) for file, label in labels.items() if file.startswith(folder)]
        as_json = [json.dumps({"file_name": file, "label": label}) for file, label in rows]
        lines = as_json if suffix == "jsonl" else ["file_name,label", *(f"{file},{label}" for file, label in rows)]
        Path(f"x/{folder}metadata.{suffix}").write_text("\n".join(lines))
    found = read_user_data("x", flat_label="")
    assert list(zip(found.labels, found.given_splits, strict=True)) == [
        ("cat", "test"),
        ("cat", "train"),
        ("dog", "train"),
    ]
    assert set(found.skipped) == {"test/3.png", "train/unlisted.png"}


def test_a_group_is_one_however_its_accents_are_encoded():
    write("0.png", "1.png")
    Path("t.csv").write_text("file,label,group\n0.png,a,Jos\u00e9\n1.png,b,Jose\u0301\n", encoding="utf-8")
    assert read_user_data("t.csv").groups.tolist() == ["Jos\u00e9"] * 2


def test_minus_one_is_a_class_where_the_other_is_one():
    write("x/0.png", "x/1.png")
    Path("x/metadata.csv").write_text("file_name,label\n0.png,-1\n1.png,1\n")
    assert read_user_data("x").classes == ["-1", "1"]


def test_metadata_that_holds_captions_leaves_the_classes_to_the_folders(caplog):
    write("x/cat/0.png", "x/dog/0.png")
    Path("x/metadata.csv").write_text("file_name,text\ncat/0.png,asleep\n")
    assert read_user_data("x").classes == ["cat", "dog"]
    assert "metadata.csv has no `label` column" in caplog.text


@pytest.mark.parametrize("classes", [["cat"], ["cat", "dog"]])
def test_cvats_folder_of_untagged_images_is_no_class(classes):
    write(*(f"x/{name}/0.png" for name in [*classes, "no_label"]))
    found = read_user_data("x", flat_label="cat")
    assert found.labels.tolist() == classes and found.skipped == {"no_label/0.png": "it has no label"}


def test_accents_may_be_stored_either_way():
    write("a.png", unicodedata.normalize("NFD", "é.png"))
    assert read_table("file,label\na.png,x\né.png,y\n") == [("a.png", "x"), ("é.png", "y")]


@pytest.mark.parametrize("labels", [["Pepper, bell", "Pepper"], ["aves;corvus", "aves;pica"]])
def test_one_label_may_hold_a_separator(labels):
    write("0.png", "1.png")
    assert [label for _, label in read_table('file,label\n0.png,"{}"\n1.png,"{}"\n'.format(*labels))] == labels


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('file,label,note\n0.png,a,"blurred\n1.png,b,ok\n', "line 2: a quote is not closed"),
        ('file,label,note\n0.png,a,"blurred\n1.png,b,5"\n2.png,b,ok\n', "line 2: a quote is not closed"),
        ('id,label,note\n0,a,ok\n1,b,"blurred\n2,b,ok\n', "line 3: a quote is not closed"),
        ('file,label,note\n0.png,a,"\n1.png,b,"\n2.png,b,ok\n', "line 2: a quote is not closed"),
        ('note,file,label\n"dim,0.png,a\n",1.png,b\n', "line 2: a quote is not closed"),
        ('id,note,label\n0,",a\n1,",b\n', "line 2: a quote is not closed"),
        ('file,label\n0.png,a\n1.png,""""\n', "line 3: a cell holds a ditto mark"),
        ("file,label\ntrain/0.png,a\nTrain/1.png,b\n", r"line 3: every image of the classes \['b'\] is missing"),
        ("file,label\n0.png,c\n1.png,a;b\n", "line 3: 1.png has several labels"),
        ('file,label\n0.png,a\n1.png,b\n2.png,"a, b"\n', "several labels"),
        ('image,choice\n0.png,"{""choices"": [""a"", ""b""]}"\n', "several labels"),
        ("file,a,b\n0.png,1,1\n", "several labels"),
        ("file,label,label\n0.png,a,b\n", "two columns"),
        ("path,verdict,label,confidence,p_value\n0.png,known,a,0.9,0.5\n", "predictions"),
        ("path,label,issue,score,detail\n0.png,a,wrong_label,1,\n", "own output"),
        ("file,label\n0.png,a\n", "could be those in test or train"),
        ("image,choice\ns3://bucket/0.png,a\n", "Download the images"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(text, cause):
    write("train/0.png", "test/0.png")
    with pytest.raises(DfcError, match=cause):
        read_table(text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("a" + " " * 200_000 + "b", "expected a path"), ("a " + "1" * 5000, "expected a path"), ("a.png 0 2", "several")],
    ids=["spaces", "digits", "two labels"],
)
def test_odd_lines_in_a_list(line, cause):
    with pytest.raises(DfcError, match=cause) as refusal:
        read_table(line, "t.txt")
    assert len(str(refusal.value)) < 400


@pytest.mark.parametrize("shape", ["(2, 8, 7)", "(2, 8, 9)", "(2, 999999999, 99999)", "(2, 8, 8", "(2, -8, 8)"])
def test_an_npz_with_a_false_header(shape):
    header = f"{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    labels = io.BytesIO()
    np.save(labels, [0, 1])
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("train_images.npy", b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(128))
        archive.writestr("train_labels.npy", labels.getvalue())
    with pytest.raises(DfcError, match="damaged"):
        read_user_data("a.npz")


def test_doubtful_classes_get_a_warning(capsys):
    dfc("data", "check", write_classes("x", names=["cat", "Cat", "dog", "cat dog", "unlabeled"]), "--k=5")
    warnings = capsys.readouterr().err
    assert all(names in warnings for names in ("read 'cat' as 'Cat'", "['cat dog']", "['unlabeled']"))


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--seed=-1"], "seed"), ([f"--seed={2**32}", "--held-out-classes=class0"], "seed")]
)
def test_a_seed_out_of_range(flags, cause, refused):
    assert cause in refused("data", "check", write_classes("x"), *flags)


def workbook(rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.active.cell(3, 16384).number_format = "0.00"
    book.save("t.xlsx")
    return "t.xlsx"


def test_a_merged_cell_counts_for_each_of_its_rows():
    write("0.png", "1.png", "2.png", "3.png")
    rows = [["Week 12"], ["file", "label", "patient"], [], ["0.png", "cat", "P1"], [], ["1.png"]]
    rows += [["2.png", "dog", 7], ["3.png", "cat"]]
    found = read_user_data(
        workbook(rows, "A1:C1", "A2:A3", "C2:C3", "B4:B6", "C4:C6", "C7:D20"), group_column="patient"
    )
    assert found.labels.tolist() == ["cat", "cat", "dog", "cat"] and found.groups.tolist() == ["P1", "P1", "7", "7"]


@pytest.mark.parametrize(("cell", "cause"), [(None, "is empty"), ('=TRIM("P1")', "is empty"), ("#N/A", "holds #N/A")])
def test_a_row_without_its_requested_group_is_refused(cell, cause):
    write("0.png", "1.png", "2.png")
    rows = [["file", "label", "patient"], ["0.png", "a", "P1"], ["1.png", "a", "P1"], ["2.png", "b", cell]]
    with pytest.raises(DfcError, match=f"line 4: the group column 'patient' {cause} for 2.png"):
        read_user_data(workbook(rows), group_column="patient")


def test_a_group_column_that_nobody_asked_for_may_have_gaps_but_not_those_of_merged_cells():
    write("0.png", "1.png", "2.png")
    Path("t.csv").write_text("file,label,group\n0.png,a,x\n1.png,a,x\n2.png,b,\n")
    assert read_user_data("t.csv").groups.tolist() == ["x", "x", ""]
    with pytest.raises(DfcError, match="line 3: the group column 'group' is empty"):
        read_table("file,label,group\n0.png,a,x\n1.png,a,\n2.png,b,y\n")


def test_a_pattern_must_find_a_group():
    write("x/a/p1.png", "x/a/p.png")
    with pytest.raises(DfcError, match=r"does not match a/p\.png"):
        read_user_data("x", group_pattern=r"p(\d*)\.")


def test_excels_unicode_text_is_a_table():
    write("0.png", "1.png")
    Path("t.txt").write_bytes(
        'Week 12\t\t\r\nFile\tLabel\tSlide\r\n0.png\t猫\ts\r\n1.png\t"a, b"\tt\r\n'.encode("utf-16")
    )
    found = read_user_data("t.txt", group_column="slide")
    assert found.labels.tolist() == ["猫", "a, b"] and found.groups.tolist() == ["s", "t"]


@pytest.mark.parametrize("line", ["{} {}", "{},{}", "{}, {}", "{}\t{}\t", "{};{}.0", '"{}","{}"', "{} , {},"])
def test_a_list_with_any_separator(line):
    rows = [("a 1.png", "0"), ("b, 2.png", "1")]
    write(*(file for file, _ in rows))
    assert read_table("".join(line.format(*row) + "\n,\n" for row in rows), "t.txt") == rows


@pytest.mark.parametrize("line", ["a.png, 3, 1", "a.jp2;3;1", "IM_0001,3,1"])
def test_a_list_with_two_numbers_asks_for_a_header(line):
    with pytest.raises(DfcError, match=r"line 1: .* add a header"):
        read_table(line, "t.txt")


def test_data_check_lists_a_few_skipped_files_of_each_reason(capsys):
    root = write_classes("x")
    for number in range(30):
        Path(root, f"class0/bad{number}.png").write_text("no image")
    os.mkfifo(Path(root, "class1/pipe.png"))
    dfc("data", "check", root, "--k=5")
    printed = capsys.readouterr().out
    assert "Skipped 31 file(s)" in printed and "and 21 more" in printed and "class1/pipe.png" in printed
