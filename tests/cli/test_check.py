import shutil
from pathlib import Path

from PIL import Image

from tests.support.images import CLASSES, write_folder
from tests.support.server import fedfit, fedfit_json


def test_check_counts_and_names_what_a_device_would_find():
    train = write_folder(Path("set/train"), 12)
    write_folder(Path("set/test"), 3)
    (train / "rows/broken.jpg").write_text("<html>")
    shutil.copy(train / "rows/0-0.png", train / "rows/copy.png")
    shutil.copy(train / "checks/0-2.png", train / "columns/twin.png")
    found = fedfit_json("check", "set", "--image-size", "8x32", "--resize", "crop")
    assert found["per_class"] == {"checks": 4, "columns": 5, "rows": 5}
    assert len(found["skipped"]) == 1 and "broken.jpg" in found["skipped"][0]
    assert [str(train / "rows/0-0.png"), str(train / "rows/copy.png")] in found["near_copies"]
    assert found["conflicts"] == [[str(train / "checks/0-2.png"), str(train / "columns/twin.png")]]
    assert "not test" in found["warnings"][0] and "14 of 14" in found["warnings"][1]
    with Image.open(found["sheet"]) as sheet:
        assert sheet.size == (1004, 3 * 44)
        assert len(sheet.crop((4, 16, 100, 40)).getcolors(10_000)) > 20


def test_a_table_with_flags_serves_from_check_to_evaluate(server):
    files = sorted(write_folder(Path("photos"), 9).rglob("*.png"))
    rows = (f"{file.relative_to('photos')},rows,{file.parent.name}\n" for file in files)
    Path("t.csv").write_text("shot,guess,truth\n" + "".join(rows))
    flags = ("--label-column", "truth", "--images", "photos")
    assert fedfit_json("check", "t.csv", *flags)["per_class"] == dict.fromkeys(CLASSES, 3)
    token = server.create(sizes=[1 / 16])["join_token"]
    join = ("join", server.url, "--token", token, "--rounds", 0, "--out", "m.onnx")
    assert fedfit_json(*join, "--data", "t.csv", *flags)["images"] == 9
    assert fedfit_json("evaluate", "m.onnx", "t.csv", *flags)["per_class"]["checks"]["images"] == 3
    for command in (("evaluate", "m.onnx"), ("predict", "m.onnx"), ("check",)):
        done = fedfit(*command, "x" * 300, check=False)
        assert done.returncode == 1 and "Traceback" not in done.stderr
