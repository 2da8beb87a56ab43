"""An image in a report: a PNG file as Base64 text, so that it is JSON like the other values."""

import base64
import io
import struct
import sys
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator

LONGEST_EDGE = 1500  # even as noise in RGBA, such an image fits into one request to the hub
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"  # the width and the height follow


def _require_png(image: "EncodedImage") -> "EncodedImage":
    """TensorBoard would serve an SVG file as one, with its scripts."""
    png = base64.b64decode(image.get("png", ""), validate=True)
    if not png.startswith(_PNG_START) or len(png) < len(_PNG_START) + 8 or max(_size(png)) > LONGEST_EDGE:
        raise ValueError(f"not a PNG file of at most {LONGEST_EDGE} pixels each way")
    return image


EncodedImage = Annotated[dict[Literal["png"], str], AfterValidator(_require_png)]


def encode_image(pixels: Any) -> EncodedImage:
    """`pixels`: a Pillow image, or an array with the channels first or last. Floats go from 0 to 1."""
    from PIL import Image

    if isinstance(pixels, Image.Image):
        image = pixels.convert("RGBA" if pixels.has_transparency_data else "RGB")
    else:
        image = Image.fromarray(_as_bytes(np.asarray(pixels)))
    image.thumbnail((LONGEST_EDGE, LONGEST_EDGE))
    image.save(png := io.BytesIO(), "PNG")
    return {"png": base64.b64encode(png.getvalue()).decode()}


def encode_figure(figure: Any) -> EncodedImage:
    """Also closes matplotlib's figure, which pyplot would keep for ever."""
    from PIL import Image

    try:
        dots_per_inch = min(figure.dpi, LONGEST_EDGE / max(figure.get_size_inches()))
        figure.savefig(png := io.BytesIO(), format="png", dpi=dots_per_inch)
    finally:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(figure)
    return encode_image(Image.open(png))


def decode_image(image: EncodedImage) -> tuple[bytes, int, int]:
    """The PNG file, its width and its height."""
    png = base64.b64decode(image["png"])
    return png, *_size(png)


def _size(png: bytes) -> tuple[int, int]:
    width, height = struct.unpack_from(">II", png, len(_PNG_START))
    return width, height


def _as_bytes(given: Any) -> Any:
    array = given[None] if given.ndim == 2 else given
    if array.ndim == 3 and len(array) in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(
            f"It has the shape {given.shape} and the type {given.dtype}. An image has the shape (height, width) or "
            "(1, 3 or 4 channels, height, width). For a histogram, flatten it"
        )
    if array.dtype.kind in "bf":
        array = (np.nan_to_num(array.astype(np.float32)).clip(0, 1) * 255).round()
    return (array[..., 0] if array.shape[2] == 1 else array).clip(0, 255).astype(np.uint8)
