"""CSV files as spreadsheets save them."""

import numpy as np
import pytest
import torch
from PIL import Image

from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.data.datasets import open_dataset
from branchify.data.images import Images
from branchify.data.options import LabelOptions
from branchify.data.sources import Sources

GREY = Preprocessing((1, 2, 2), (0,), (1,))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("listed")
    (root / "images").mkdir()
    for level, name in enumerate([*"abc", *map(str, range(60))]):
        Image.fromarray(np.full((2, 2), level, np.uint8)).save(root / "images" / f"{name}.png")
    return root


@pytest.fixture
def read(folder):
    def read(text, classes=None, **options):
        (folder / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_dataset(folder / "labels.csv", LabelOptions(**options), ModelInfo(class_names=classes))

    return read


def targets(dataset):
    images = Images(dataset.splits["all"], dataset.classes, GREY, reused=False)
    pixels, target = next(images.batches([torch.arange(len(images))]))
    assert pixels[:, 0, 0, 0].tolist() == list(range(len(images)))
    return target.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "image,label\na.png,cat\nb.png,dog\nc.png,cat\n",
        "\ufeffImage;Label\r\na.png;cat\r\nb.png;dog\r\nc.png;cat\r\n;\r\n;\r\n",
        'sep=;\n"File name";"Class";\n"c.png";"cat";\n"a.png";"cat";\n"b.png";"dog";',
        "Pets, March\t\n\t\npath\tlabel\nimages\\a.png\tcat\nIMAGES/B.PNG\tdog \n./images/c.png\t Cat\n",
        ",id,species\r0,a,cat\r1,b,dog\r2,c,cat\r",
        'label, notes, photo, weight\ncat, "thin,\nold", a.png, 3\ndog,,b.png,4\ncat,,c.png\n',
        "image,cat,dog\na.png,1,0\nb.png,0,1\nc.png,1,0\n",
        "image,cat,dog,Remarks\na.png,1E+00,0,sleepy\nb.png,0E+00,\uff11,\nc.png,1,0,\n",
    ],
)
def test_one_class_a_row(read, text):
    dataset = read(text)
    assert (dataset.task.kind, dataset.classes, targets(dataset)) == ("multiclass", ("cat", "dog"), [0, 1, 0])
    assert dataset.fingerprint == read("image,label\na.png,cat\nb.png,dog\nc.png,cat").fingerprint
    assert dataset.fingerprint != read("image,label\na.png,cat\nb.png,dog\nc.png,dog").fingerprint


@pytest.mark.parametrize(
    "text",
    [
        "image,label\na.png,sea;sky\nb.png,sky\nc.png,\n",
        'image;label\na.png;"sky; sea"\nb.png;sky\nc.png;\n',
        'image,tags\na.png,"sea, sky"\nb.png,sky\nc.png',
        "image,tags\na,sea sky\nb,sky\nc,\n",
        "image,label\na.png,\"['sea', 'sky']\"\nb.png,['sky']\nc.png,[]\n",
        "image,sea,sky\na.png,1,1\nb.png,0,1.0\nc.png,0,0\n",
        "image;sea;sky\na.png;x;TRUE\nb.png;;TRUE\nc.png;;FALSE\n",
    ],
)
def test_several_tags_a_row(read, text):
    dataset = read(text)
    assert (dataset.task.kind, dataset.classes) == ("multilabel", ("sea", "sky"))
    assert targets(dataset) == [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "image,mass\na.png,1234.5\nb.png,-0.25\nc.png,2000\n",
        "image;mass\na.png;1.234,5\nb.png;-0,25\nc.png;2.000\n",
        "image;mass\na.png;1\u00a0234,50\nb.png;\u22122,5E-01\nc.png;2000\n",
        'image,mass\na.png,"1,234.5"\nb.png,-.25\nc.png,"2,000"\n',
        'image,mass\na.png,"1234,5"\nb.png,"-0,25"\nc.png,2000\n',
    ],
)
def test_numbers(read, text):
    dataset = read(text)
    assert (dataset.task.kind, dataset.classes) == ("regression", ("mass",))
    assert targets(dataset) == [[1234.5], [-0.25], [2000]]


def test_the_task_settles_whole_numbers(read):
    text = "image,grade\na.png,10\nb.png,2\nc.png,2.0\n"
    assert targets(read(text, task="regression")) == [[10], [2], [2]]
    as_classes = read(text, task="multiclass")
    assert (as_classes.classes, targets(as_classes)) == (("2", "10"), [1, 0, 0])
    assert targets(read("image,ill\na.png,1\nb.png,0", task="multilabel")) == [[1], [0]]


def test_spellings_of_one_class_are_joined(read):
    cells = ["10", "1.0E+01", "\uff11\uff10", "1E1", "cat", "Cat.", "\uff43at", "cat", "A+", "A-"]
    dataset = read("image,label\n" + "".join(f"{row}.png,{cell}\n" for row, cell in enumerate(cells)))
    assert [s.class_name for s in dataset.splits["all"]] == [*["10"] * 3, "1E1", *["cat"] * 4, "A+", "A-"]


def test_a_slip_is_pointed_out_and_does_not_change_the_task(read):
    rows = "".join(f"{row}.png,{'cat' if row % 2 else 'dog'}\n" for row in range(12))
    with pytest.warns(UserWarning, match=r"row 14.*'cta;' is in one row only"):
        assert read(f"image,label\n{rows}a.png,cta;").task.kind == "multiclass"
    with pytest.raises(BranchifyError, match=r"row 14.*Did you mean cat.*task='multiclass'"):
        read(f"image,label\n{rows}a.png,cats")
    assert read(f"image,label\n{rows}a.png,cats", task="multiclass").classes == ("cat", "cats", "dog")


def test_class_names_may_hold_commas_and_spaces(read):
    dataset = read('image,label\na.png,"tench, Tinca tinca"\nb.png,hot dog\nc.png,dog\n')
    assert dataset.classes == ("dog", "hot dog", "tench, Tinca tinca")


def test_a_trained_models_classes_show_its_columns(read):
    text = "image,label,coat,age,mass\na.png,cat,red,1.5,3\nb.png,dog,grey,2,4\n"
    assert targets(read(text, classes=("grey", "red", "white"))) == [1, 0]
    assert targets(read(text, task="regression", classes=("mass", "age"))) == [[3, 1.5], [4, 2]]
    assert targets(read(text, label_columns=["Age"])) == [[1.5], [2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "image,label\na.png,cat\n\nz.png,dog\nb.png,dog",
            r"row 4, column 'image': 'z.png' is not in .*images",
        ),
        ("image,label\na.png,cat\nb.png,dog\nA.png,cat", "row 4.*duplicate of row 2"),
        ("image,label\na.png,cat\nb.png,", "row 3.*empty"),
        ("image,label\na.png,cat\nb.png,#N/A", "row 3.*missing value"),
        ('image,label\na.png,"cat\nb.png,dog\nc.png,dog', "row 2.*quote"),
        ("image,age\na.png,31\nb.png,40", "classes or amounts.*task="),
        ("image,age\na.png,3.5\nb.png,4\nc.png,four", "row 4.*'four' is not a plain number"),
        ("image,age\na.png,3,5\nb.png,4", "row 2, has 3 cells"),
        ("image;age\na.png;3,5\nb.png;4,5\nc.png;5.5", "row 4.*decimals"),
        ("image;mass\na.png;1.234\nb.png;12", "row 2.*may be 1.234 or 1234"),
        ("image,cover\na.png,12%\nb.png,40%", "Remove the units"),
        ("image,label\na.png,hot dog\nb.png,hot\nc.png,dog", "row 2.*one class or several tags"),
        ("image,sea,sky\na.png,1,1\nb.png,0,\nc.png,0,0", "row 3, column 'sky': expected 0 or 1"),
        ("image,coat,eyes\na.png,red,blue", "coat, eyes.*label_columns"),
        ("image,label,checked\na.png,cat,dog\nb.png,dog,", "'label' and 'checked' both hold the classes"),
        ("image,label,new_label\na.png,0,1\nb.png,1,1", "'label' and 'new_label' both hold"),
        ("image,label\na.png,0\nb.png,1\nc.png,about 1", "row 4.*other classes are numbers"),
        ("\n", "is empty"),
        ("image,Target\na.png,3\nb.png,12 3\nc.png,12", "row 3.*numbered tags.*multilabel"),
        ('image,label\na.png,3\nb.png,"7,3"\nc.png,7', "row 3.*numbered tags"),
        ("image,label,is_train\na.png,cat,1\nb.png,dog,0", "'is_train' may mark a split"),
        ("image,sea,sky,test\na.png,1,1,0\nb.png,0,1,1", "'test' may mark a split"),
        ("image,label,is_valid\na.png,cat,1\nb.png,dog,1\nc.png,dog,0", "'is_valid' may mark a split"),
        ("image,label,group,patient\na.png,x,1,1\nb.png,z,1,2\nc.png,z,2,2", "group and patient group"),
        ("image,label,split\na.png,cat,train\nb.png,dog,later", "row 3.*train, val or test"),
        (
            "image,label,split,patient\na.png,x,train,7\nb.png,z,val,7",
            "row 3.*val here, and in train in row 2",
        ),
        ("image,label,split,patient\na.png,x,train,7\nb.png,z,val,7.0", "row 3.*val here, and in train"),
        ("image,label,patient\na.png,x,7\nb.png,z,n/a", "row 3, column 'patient'.*missing value"),
        ("image,label\na.png,cat\nb.png,dog\nc.png,not sure; ask", "row 4.*one class or several tags"),
        ("image,label\na.png,cat\nb.png,dog\nTotal,", "row 4.*'Total' is not in"),
        ("image,area\na.png,3.5\nb.png,4\nc.png,10²", "row 4.*not a plain number"),
        ("image,label,label\na.png,cat,dog", "two columns called 'label'"),
        ("a.png,cat\nb.png,dog", "no header"),
        ("image,label\n", "no rows"),
        ("image,label\na.png,café".encode("cp1252"), "line 2, is not UTF-8"),
        ("image,label\na.png,cat".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_fault_is_named(read, text, message):
    with pytest.raises(BranchifyError, match=message):
        read(text)


def test_a_split_column_is_followed(read):
    with pytest.warns(UserWarning, match="test rows .* no labels"):
        dataset = read("image,label,Split\na.png,cat,Train\nb.png,dog,train\nc.png,cat,valid\n0.png,,test")
    names = {split: [s.image.stem for s in own] for split, own in dataset.for_training().splits.items()}
    assert names == {"train": ["a", "b"], "val": ["c"]}


@pytest.mark.parametrize("label", [lambda patient: "ab"[patient % 2], lambda patient: patient + 0.5])
def test_a_patient_stays_on_one_side(read, label):
    rows = [f"{index}.png,P{index // 3},{label(index // 3)}" for index in range(60)]
    splits = read("\n".join(["image,Patient ID,target", *rows])).for_training().splits
    train, val = ({sample.group for sample in splits[side]} for side in ("train", "val"))
    assert (len(train), len(val), len(splits["val"])) == (18, 2, 6)
    assert {s.class_name for s in splits["val"]} == {s.class_name for s in splits["train"]}


def test_the_only_patient_with_a_class_is_trained_on(read):
    for rare in range(4):
        rows = [f"{index}.png,{index // 2},{'rare' if index // 2 == rare else 'usual'}" for index in range(8)]
        val = read("\n".join(["image,group,label", *rows])).for_training().splits["val"]
        assert [sample.class_name for sample in val] == ["usual"] * 2


def test_excels_unicode_text_keeps_its_accents(read):
    dataset = read("image\tlabel\r\na.png\tcafé\r\nb.png\tGröße\r\n".encode("utf-16"))
    assert dataset.classes == ("Größe", "café") and targets(dataset) == [1, 0]


@pytest.mark.parametrize(
    ("title", "cells"), [("is_valid", ("False", "False", "True")), ("Usage", ("Training", "Training", "Dev"))]
)
def test_other_columns_that_mark_the_validation_rows_are_followed(read, title, cells):
    dataset = read("image,label,{}\na.png,cat,{}\nb.png,dog,{}\nc.png,cat,{}".format(title, *cells))
    assert [sample.image.stem for sample in dataset.splits["val"]] == ["c"]


def test_columns_that_only_resemble_others_are_left_alone(read):
    assert read("image,bus,car,train\na.png,1,1,0\nb.png,0,0,1").classes == ("bus", "car", "train")
    assert targets(read("image,label,sex\na.png,0,1\nb.png,1,0")) == [0, 1]
    assert targets(read("image,label,checked\na.png,cat,Cat\nb.png,dog,")) == [0, 1]


def test_the_widest_groups_are_kept_whole(read):
    dataset = read("image,label,group,patient\na.png,x,1,p\nb.png,z,2,p\nc.png,z,3,q")
    assert [sample.group for sample in dataset.splits["all"]] == ["p", "p", "q"]


def test_numbered_tags(read):
    dataset = read("image,Target\na.png,3\nb.png,12 3\nc.png,12", task="multilabel")
    assert (dataset.classes, targets(dataset)) == (("3", "12"), [[1, 0], [1, 1], [0, 1]])


@pytest.mark.parametrize("text", ["a\nb\nc\n", "ImageId\na\nb\nc", "a.png\r\nb.png\r\nc.png"])
def test_a_list_of_names_loses_no_line(text, folder):
    (folder / "list.txt").write_text(text)
    assert [source.image.stem for source in Sources([folder / "list.txt"])] == [*"abc"]


def export(root, sheet, **texts):
    for split, text in texts.items():
        (root / split).mkdir()
        for name in "ab":
            (root / split / f"{name}.png").touch()
        if text:
            (root / sheet.format(split)).write_text(text)
    return root


@pytest.mark.parametrize("sheet", ["{}/_classes.csv", "{}.csv"])
def test_each_split_may_have_its_own_file(sheet, tmp_path):
    train, valid = "filename, bolt, nut\na.png, 1, 0\nb.png, 0, 1", "nut;bolt;FileName\n1;0;a.png\n1;0;b.png"
    with pytest.warns(UserWarning, match="test rows .* no labels"):
        dataset = open_dataset(export(tmp_path, sheet, train=train, valid=valid, test="filename\na.png"))
    assert dataset.classes == ("bolt", "nut")
    assert {split: [(s.name, s.class_name) for s in own] for split, own in dataset.splits.items()} == {
        "train": [("train/a.png", "bolt"), ("train/b.png", "nut")],
        "val": [("valid/a.png", "nut"), ("valid/b.png", "nut")],
    }


@pytest.mark.parametrize(
    ("val", "message"),
    [
        ("image,label,patient\na.png,x,3\nb.png,,4", r"val/labels\.csv, row 3.*empty"),
        ("image,label,patient\na.png,x,2", r"val/labels\.csv, row 2.*train in row 3 of .*train/labels"),
        ("image,label\na.png,x", r"has the column 'patient', and .*val/labels\.csv has not"),
        ("", "val has no CSV file"),
    ],
)
def test_a_fault_in_one_splits_file_names_that_file(val, message, tmp_path):
    with pytest.raises(BranchifyError, match=message):
        open_dataset(export(tmp_path, "{}/labels.csv", train="image,label,patient\na,x,1\nb,z,2", val=val))


def test_the_folder_of_the_listed_images_can_be_named(tmp_path):
    (export(tmp_path, "", large="", small="") / "labels.csv").write_text("image,label\na,x\nb,z")
    with pytest.raises(BranchifyError, match="Name the folder with `images`"):
        open_dataset(tmp_path / "labels.csv")
    samples = open_dataset(tmp_path / "labels.csv", LabelOptions(images="small")).splits["all"]
    assert [sample.name for sample in samples] == ["small/a.png", "small/b.png"]


def test_a_run_that_ignored_a_flag_column_keeps_its_division(read):
    rows = "".join(f"\n{index}.png,{'ab'[index % 2]},{index < 20}" for index in range(60))
    earlier = read("image,label,notes" + rows).for_training()
    flagged = read("image,label,is_valid" + rows)
    assert flagged.for_training(earlier.fingerprint).splits == earlier.splits
    assert len(flagged.for_training(flagged.fingerprint).splits["val"]) == 20
