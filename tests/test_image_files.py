"""task=images: photos and folders as people have them."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rdzv
from tests.workload.pictures import COLOURS, noisy, save_pictures
from train.tasks.images import files, pictures
from train.tasks.images.folder import ImageFolder
from train.tasks.images.pictures import open_picture

GREYS = np.kron([[255, 90, 0], [180, 40, 140]], np.ones((16, 16))).astype(np.uint8)  # white at the top left
UPRIGHT = Image.fromarray(GREYS).convert("RGB")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def black_where_transparent(mode):
    grey, alpha = np.where(GREYS == 255, [[[0]], [[0]]], [GREYS, np.full_like(GREYS, 255)]).astype(np.uint8)
    return Image.fromarray(np.dstack([grey, alpha])).convert(mode)


def with_palette():
    picture = Image.frombytes("P", UPRIGHT.size, GREYS.tobytes())
    picture.putpalette([value % 255 for value in range(256) for _ in "RGB"])
    return picture


AS_SAVED = {
    "turned left.JPG": (UPRIGHT.transpose(Image.Transpose.ROTATE_90), oriented(6)),
    "turned right.tiff": (UPRIGHT.transpose(Image.Transpose.ROTATE_270), oriented(8)),
    "mirrored.webp": (UPRIGHT.transpose(Image.Transpose.FLIP_LEFT_RIGHT), oriented(2) | {"lossless": True}),
    "grey.jpeg": (UPRIGHT.convert("L"), {}),
    "cmyk.jpg": (UPRIGHT.convert("CMYK"), {}),
    "16 bits.png": (Image.fromarray(GREYS.astype(np.uint16) * 257), {}),
    "16 bits, big-endian.tif": (Image.fromarray((GREYS.astype(np.uint16) * 257).astype(">u2")), {}),
    "16 bits.pgm": (Image.fromarray(GREYS.astype(np.uint16) * 257), {}),
    "floats.tif": (Image.fromarray(GREYS / np.float32(255)), {}),
    "rgba.png": (black_where_transparent("RGBA"), {}),
    "grey and alpha.PNG": (black_where_transparent("LA"), {}),
    "palette.png": (with_palette(), {"transparency": 255}),
    "palette.gif": (with_palette(), {"transparency": 255}),
    "really a png.jpg": (UPRIGHT, {"format": "PNG"}),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_picture_looks_the_same_however_it_was_saved(name):
    picture, options = AS_SAVED[name]
    picture.save(name, **options)
    assert files.is_picture(Path(name))
    np.testing.assert_allclose(np.asarray(open_picture(Path(name), 32), int), np.asarray(UPRIGHT), atol=3)


def test_a_large_photo_is_decoded_smaller_but_not_too_small():
    UPRIGHT.resize((1200, 800)).save("photo.jpg", **oriented(6))
    assert open_picture(Path("photo.jpg"), 150).size == (200, 300)


def contents(folder):
    return folder.fingerprint(), [sample.path.read_bytes() for sample in [*folder.training, *folder.validation]]


def test_a_copy_from_another_system_has_the_same_order_split_and_fingerprint(capsys):
    clean = ImageFolder.read(save_pictures("clean"), 0.2)
    for number, file in enumerate(sorted(Path("clean").glob("*/*"), reverse=True)):
        name = unicodedata.normalize("NFD", file.parent.name)
        copy = Path("zip/photos", name, "2024" * (number % 2), f"{'aB'[number % 2]}é {number}.PNG")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    junk = [".DS_Store", "Thumbs.db", "red/._1.png", "red/THUMBS.DB", "red/desktop.ini", "red/@eaDir/1.png"]
    for name in [*junk, "../__MACOSX/photos/red/1.png", ".ipynb_checkpoints/1.png"]:
        Path("zip/photos", name).resolve().parent.mkdir(parents=True, exist_ok=True)
        Path("zip/photos", name).write_bytes(b"\0\5\26\7")
    copied = ImageFolder.read(Path("zip"), 0.2)
    assert (copied.classes, contents(copied)) == (list(COLOURS), contents(clean))
    assert [sample.label for sample in clean.validation] == [0, 0, 1, 1, 2, 2]
    assert capsys.readouterr().err == ""

    noisy(COLOURS["red"], 99).save("clean/red/3.png")
    assert ImageFolder.read(Path("clean"), 0.2).fingerprint() != copied.fingerprint()


def test_what_is_left_out_is_named(capsys):
    save_pictures("data", count=2)
    Path("data/empty").mkdir()
    for name in ["red/a.txt", "red/b.txt", "red/raw.CR2", "loose.png"]:
        Path("data", name).touch()
    assert str(ImageFolder.read(Path("data"), 0)) == "6 training and 0 validation pictures of 3 classes"
    said = capsys.readouterr().err
    assert [name for name in ["a.txt and 1 more", "raw.CR2", "empty", "loose.png"] if name not in said] == []


@pytest.mark.parametrize(
    ("parts", "training", "validation"),
    [
        ({"train": 5, "val": 2, "test": 3}, 15, 6),
        ({"Training": 5, "Test": 3}, 15, 9),
        ({"train": 5}, 12, 3),
        ({"train": 5, "test": 0}, 12, 3),
    ],
)
def test_a_folders_own_split_is_used(parts, training, validation):
    for number, (name, count) in enumerate(parts.items()):
        save_pictures(Path("data", name), count, first=10 * number)
        if not count:  # a competition's test pictures have no classes
            UPRIGHT.save(Path("data", name, "unlabelled.png"))
    folder = ImageFolder.read(Path("data"), 0.2)
    assert (folder.classes, len(folder.training), len(folder.validation)) == (list(COLOURS), training, validation)


def test_train_can_be_a_class():
    save_pictures("data", count=2).joinpath("red").rename("data/train")
    assert ImageFolder.read(Path("data"), 0).classes == ["blue", "grün", "train"]


def test_copies_stay_on_one_side_and_a_lone_picture_is_trained_on(capsys):
    save_pictures("data", count=2)
    Path("data/blue/1.png").unlink()
    for number in range(2):
        shutil.copy(f"data/red/{number}.png", f"data/red/{number} copy.png")
    folder = ImageFolder.read(Path("data"), 0.9)
    assert [[sample.label for sample in part] for part in (folder.training, folder.validation)] == [
        [0, 1, 2, 2],
        [1, 2, 2],
    ]
    assert capsys.readouterr().err == ""

    shutil.copytree("data", "split/train")
    shutil.copytree("data/red", "split/val/blue")
    ImageFolder.read(Path("split"), 0)
    said = capsys.readouterr().err
    assert "in two classes" in said
    assert "also trained on" in said


def test_every_unreadable_file_is_named_with_its_cause(monkeypatch):
    monkeypatch.setattr(pictures, "readable_formats", lambda: ["JPEG", "PNG"])
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    save_pictures("data", count=2)
    noisy(COLOURS["red"], 0).resize((200, 200)).save("whole.jpg")
    broken = {
        "cut.jpg": (Path("whole.jpg").read_bytes()[:-900], "truncated"),
        "empty.png": (b"", "it is empty"),
        "page.jpg": (b"<html>Not found</html>", "not a picture"),
        "IMG_1.HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "pip install pillow-heif"),
    }
    for name, (content, _) in broken.items():
        Path("data/red", name).write_bytes(content)
    with pytest.raises(rdzv.RdzvError, match="4 of 10 pictures cannot be read") as raised:
        ImageFolder.read(Path("data"), 0.2)
    for name, (_, cause) in broken.items():
        assert cause in next(line for line in str(raised.value).splitlines() if name in line)


def test_pictures_are_decoded_again_only_after_a_change(monkeypatch):
    first = ImageFolder.read(save_pictures("data", count=2), 0)
    with monkeypatch.context() as patch:
        patch.setattr(files, "open_picture", None)
        assert ImageFolder.read(Path("data"), 0) == first
    Path("data/red/0.png").write_bytes(b"gone")
    with pytest.raises(rdzv.RdzvError, match=r"0\.png"):
        ImageFolder.read(Path("data"), 0)


@pytest.mark.parametrize(
    ("names", "error"),
    [
        ([], "does not exist on this machine"),
        (["1.png", "2.png"], "no folder with pictures"),
        (["cats/1.png"], "only the class cats"),
        (["train/cat.1.png", "test/1.png"], "train has no folder with pictures"),
        (["train/a/1.png", "train/b/1.png", "val/B/1.png"], "class B, which has no training pictures"),
        (["a/1.png", "b/1.png", "b/.2.png.icloud"], "only in iCloud"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_explained(names, error):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        UPRIGHT.save(Path("data", name), "PNG")
    with pytest.raises(rdzv.RdzvError, match=error):
        ImageFolder.read(Path("data"), 0.2)
