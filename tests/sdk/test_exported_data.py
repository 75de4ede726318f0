"""Data as other tools export it. Each layout holds four cats and two dogs."""

import io
import json
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from edge_sdk import DataError, Table
from edge_sdk.data.location import FOR_TESTING, Remarks
from edge_sdk.data.sources import classes_in, list_sources, read_source
from fedfit_core.support.classes import ClassIndex
from fedfit_export.inputs import ImageModality
from fedfit_export.inputs.images.decoding import encode_png

# Not in alphabetical order, so that another tool's numbering would show.
CLASSES = ClassIndex(["dog", "cat"])
PETS = list(enumerate(["cat"] * 4 + ["dog"] * 2))
EXPECTED = [(number, CLASSES(name)) for number, name in PETS]


def picture(number):
    return encode_png(np.full((4, 4, 1), number, np.uint8))


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def photos(pattern, offset=0):
    for number, name in PETS:
        put(pattern.format(n=number, name=name), picture(number + offset))


def table(path, heading, row):
    rows = (
        row.format(n=n, name=name, cat=int(name == "cat"), dog=int(name == "dog"))
        for n, name in PETS
    )
    put(path, "\n".join([heading, *rows]))


def zipped(path, pattern, only=None):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("__MACOSX/._0.png", "clutter")
        archive.writestr("manifest.json", "{}")
        for number, name in PETS:
            if only in (None, name):
                archive.writestr(pattern.format(n=number, name=name), picture(number))
    put(path, content.getvalue())


def read(data, remarks=None, **options):
    sources = list_sources(data, CLASSES, remarks or Remarks(), **options)
    pairs = (
        pair for one in sources for pair in read_source(one, ImageModality((4, 4, 1)), CLASSES)
    )
    return sorted((int(pixels.max()), label) for pixels, label in pairs)


def splits():
    for offset, split in ((0, "train"), (10, "valid"), (20, "test")):
        photos(f"set/{split}/{{name}}/{{n}}.png", offset)


def kaggle_folders():
    photos("set/archive/seg_train/seg_train/{name}/{n}.png")
    photos("set/archive/seg_test/seg_test/{name}/{n}.png", 20)
    photos("set/archive/seg_pred/seg_pred/{n}.png", 30)


def kaggle_ids():
    photos("set/train/ab{n}.png"), photos("set/test/ab{n}.png", 20)
    table("set/train.csv", "id,label", "ab{n},{name}")
    (
        table("set/test.csv", "id", "ab{n}"),
        table("set/sample_submission.csv", "id,label", "ab{n},cat"),
    )


def kaggle_breeds():
    photos("set/train_images/{n}.jpg"), photos("set/test_images/{n}.jpg", 20)
    table("set/labels.csv", "image_id,breed", "{n}.jpg,{name}")


def roboflow():
    for offset, split in ((0, "train"), (10, "valid")):
        photos(f"set/{split}/p{{n}}_jpg.rf.0a.jpg", offset)
        row = "p{n}_jpg.rf.0a.jpg, 0, {cat}, {dog}"
        table(f"set/{split}/_classes.csv", "filename, Unlabeled, cat, dog", row)
    put("set/README.roboflow.txt", "Pets - v1, exported on a Monday")


def label_studio_csv():
    photos("set/photos/my {n}.png")
    heading = '"annotation_id","annotator","choice","created_at","id","image","lead_time"'
    row = '{n},1,"{name}","2025-01-01",{n},"/data/upload/3/0123abc{n}-my%20{n}.png",1.5'
    table("set/project-3-at-2025.csv", heading, row)


def label_studio_json():
    photos("set/pets/{n}.png")
    tasks = [
        {
            "data": {"image": f"/data/local-files/?d=pets/{number}.png"},
            "annotations": [
                {"result": [{"value": {"choices": [name]}}]},
                {"result": [{"value": {"choices": ["fox"]}}], "was_cancelled": True},
            ],
        }
        for number, name in PETS
    ]
    put("set/project.json", json.dumps(tasks))


def hugging_face_folder():
    photos("set/data/train/{n}.png")
    table("set/data/train/metadata.jsonl", "", '{{"file_name": "{n}.png", "label": "{name}"}}')


def hugging_face_parquet():
    about = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    Path("set/data").mkdir(parents=True)
    for shard, pets in (("train-0", PETS[:3]), ("train-1", PETS[3:]), ("test-0", PETS)):
        rows = [{"image": {"bytes": picture(n)}, "label": int(name == "dog")} for n, name in pets]
        content = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
        pyarrow.parquet.write_table(content, f"set/data/{shard}.parquet")


def teachable_machine():
    (
        zipped("set/cat-samples.zip", "{n}.jpg", "cat"),
        zipped("set/dog-samples (1).zip", "{n}.jpg", "dog"),
    )


def teachable_machine_unpacked():
    photos("set/{name}-samples/{n}.jpg")


def indices_with_names():
    photos("set/images/{n}.png"), put("set/classes.txt", "cat\ndog\n")
    table("set/train.txt", "", "images/{n}.png,{dog}")


def from_another_machine():
    photos("set/pets/{name}/{n}.png")
    table("set/all.csv", "path,label", "C:\\Users\\me\\pets\\{name}\\{n}.png,{name}")


def one_table_beside_all_splits():
    splits(), put("set/cover.png", picture(99))
    put("set/birds.csv", "filepaths,labels\ntrain/cat/0.png,cat\ntest/dog/5.png,dog")


def a_column_of_splits():
    photos("set/images/{n}.png")
    table("set/all.csv", "url,file,species,blurry,split", "http://a/{n}.png,{n}.png,{name},0,train")
    put("set/all.csv", Path("set/all.csv").read_text() + "\nhttp://a/9.png,9.png,cat,1,test")


def images_in_parts():
    photos("set/part_{name}/{n}.png")
    table("set/labels.csv", "image_id,class_id", "{n},1{dog}")
    put("set/label_num_to_name_map.json", '{"10": "cat", "11": "dog"}')


def a_list_with_spaces():
    photos("set/images/my {n}.png"), put("set/classes.txt", "10 cat\n11 dog")
    table("set/train.txt", "", "my {n}.png 1{dog}")


@pytest.mark.parametrize(
    "export",
    [
        *(one_table_beside_all_splits, a_column_of_splits, images_in_parts, a_list_with_spaces),
        *(splits, kaggle_folders, kaggle_ids, kaggle_breeds, roboflow),
        *(label_studio_csv, label_studio_json, hugging_face_folder, hugging_face_parquet),
        *(teachable_machine, teachable_machine_unpacked, indices_with_names, from_another_machine),
    ],
)
def test_an_export_gives_its_training_images_and_its_classes(export):
    export()
    assert (read(Path("set"), remarks := Remarks()), remarks.skipped) == (EXPECTED, [])
    assert classes_in(Path("set")) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("a.zip", "{name}/{n}.png"),
        ("a.ZIP", "pets/train/{name}/{n}.png"),
        ("a.tm", "{name}-!-{n}.jpg"),
    ],
)
def test_a_zip_is_read_as_it_is(name, pattern):
    zipped(name, pattern)
    assert read(Path(name)) == EXPECTED


def test_scoring_takes_the_test_split_and_says_so():
    splits()
    assert read(Path("set"), remarks := Remarks(), splits=FOR_TESTING)[0][0] == 20
    assert remarks.warnings == [f"reading {Path('set/test')}, and not train, valid"]


def test_a_class_may_be_called_train():
    photos("set/train/{name}/{n}.png")
    assert {one.label for one in list_sources(Path("set"), ClassIndex(["cat", "train"]))} == {1}


def test_numbers_are_the_federations_and_the_user_is_told():
    photos("{n}.png"), table("t.csv", "file,class_id", "{n}.png,{cat}")
    assert read(Path("t.csv"), remarks := Remarks()) == EXPECTED
    assert "0 is 'dog'" in remarks.warnings[0]


def test_flags_settle_what_cannot_be_told():
    photos("one/{n}.png", 10), photos("other/{n}.png")
    table("t.csv", "shot,first,second", "{n},cat,{name}")
    for hints, message in (
        ({}, "--path-column"),
        ({"path_column": "shot"}, "--label-column"),
        ({"path_column": "shot", "label_column": "third"}, "no column 'third'"),
        ({"path_column": "1", "label_column": "Second"}, "choose with --images"),
    ):
        with pytest.raises(DataError, match=message):
            read(Table("t.csv", **hints))
    assert read(Table("t.csv", path_column="1", label_column="3", images="other")) == EXPECTED


def test_a_missing_image_does_not_get_another_folders():
    from_another_machine()
    Path("set/pets/cat/0.png").rename("set/pets/dog/0.png")
    with pytest.raises(DataError, match=r"cat.0\.png: No such file"):
        read(Path("set/all.csv"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("4.png;dog", "there is no image '4.png;dog'"),
        ("my dog, asleep.png,dog", "there is no image 'my dog'"),
        (",dog", "it names no image"),
        ("0.png,cat", "0.png is listed further up too"),
        ('4.png,"{""choices"": [""cat"", ""dog""]}"', "4.png has several classes: cat, dog"),
        ("Total,2", "there is no image 'Total'"),
    ],
)
def test_a_row_that_is_not_used_is_named_with_its_cause(row, cause):
    photos("{n}.png"), put("t.csv", f"path,label\n0.png,cat\n{row}\n1.png,cat")
    assert len(read(Path("t.csv"), remarks := Remarks())) == 2
    assert remarks.skipped == [f"line 3 of t.csv: {cause}"]


def test_an_unknown_class_is_an_error_beside_an_id_too():
    photos("{n}.png"), table("t.csv", "image,label", "{n},{name}s")
    with pytest.raises(DataError, match="line 2: unknown class 'cats'"):
        read(Path("t.csv"))


def test_labels_count_however_late_they_begin():
    put("t.csv", "photo,species\n" + "".join(f"{n}.png,{'cat' * (n >= 55)}\n" for n in range(80)))
    assert Counter(one.label for one in list_sources(Path("t.csv"), CLASSES)) == {-1: 55, 1: 25}


def test_one_unclear_tick_costs_one_row():
    photos("{n}.png"), table("t.csv", "path,cat,dog", "{n}.png,{cat},{dog}")
    put("t.csv", Path("t.csv").read_text().replace("0.png,1,0", "0.png,1,?"))
    assert read(Path("t.csv"), remarks := Remarks()) == EXPECTED[1:]
    assert remarks.skipped == ["line 2 of t.csv: 0.png has neither 0 nor 1 for dog"]


@pytest.mark.parametrize(
    ("text", "cats"),
    [("month,euros\nMay,3", 0), ("3.png", 0), ("3.png,a sleepy pet", 0), ("3.png,cat", 1)],
)
def test_loose_images_all_count_whatever_table_lies_beside_them(text, cats):
    photos("set/{n}.png"), put("set/notes.csv", text)
    assert Counter(label for _, label in read(Path("set"))) == Counter({-1: 6 - cats, 1: cats})
