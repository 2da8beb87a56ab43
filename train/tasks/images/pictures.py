"""Opening a picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

import rdzv

HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"}
SUFFIXES |= {".pbm", ".pgm", ".ppm", ".pnm", ".jp2", *HEIF_SUFFIXES}
# A suffix may be wrong, so the content decides. Pillow knows more formats, but for some it starts other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "HEIF"]
HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")  # at the fifth byte of a file

Image.init()
with suppress(ImportError):  # here, so that loader processes have it too
    import_module("pillow_heif").register_heif_opener()


class Unreadable(rdzv.RdzvError):
    """Its text is the file's path and the cause."""


def readable_formats() -> list[str]:
    return [name for name in FORMATS if name in Image.OPEN]


def open_picture(path: Path, least_edge: int) -> Image.Image:
    """A large JPEG file is decoded at a half, a quarter or an eighth of its size, which is several times as fast."""
    try:
        with Image.open(path, formats=readable_formats()) as picture:
            picture.draft(None, (least_edge, least_edge))
            return _in_rgb(ImageOps.exif_transpose(picture))
    except UnidentifiedImageError as error:
        raise Unreadable(f"{path}: {_why_unknown(path)}") from error
    except Exception as error:  # each decoder has errors of its own for a damaged file
        raise Unreadable(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode[0] in "IF":  # Pillow would cut these off at 255, which leaves a white picture
        values = np.nan_to_num(np.asarray(picture, np.float32))
        depths = [65535] if picture.mode.startswith("I;16") else [1, 255, 65535]
        white = next((depth for depth in depths if values.max() <= depth), values.max())
        picture = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _why_unknown(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(12)
    if start[4:].startswith(HEIF_BRANDS) and "HEIF" not in Image.OPEN:
        return f"it is a HEIC photo. To read those, run on each machine: {sys.executable} -m pip install pillow-heif"
    return "it is damaged, or not a picture" if start else "it is empty"
