"""Which classes the model mistakes for which: as a picture, and as a table that has any class's full name."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MOST_LABELLED = 40  # with more classes, the cells are too small for text
MOST_CELLS = 1000  # in a row. With more classes, neighbours share a cell
CELL, FONT_SIZE = 66, 30  # large, since TensorBoard shrinks an image by dropping pixels, and thin strokes with them
LONGEST_LABEL = 24
BLUE = np.array([8, 69, 148])


class Confusion:
    def __init__(self, classes: Sequence[str], labels: Sequence[int], predictions: Sequence[int]) -> None:
        self._classes = classes
        self._counts = Counter(zip(labels, predictions, strict=True))
        self._totals, self._chosen = Counter(labels), Counter(predictions)

    def balanced_accuracy(self) -> float:
        """The mean recall of the classes, in which a rare class counts as much as a common one."""
        return sum(self._counts[label, label] / total for label, total in self._totals.items()) / len(self._totals)

    def table(self) -> str:
        def percent(part: int, whole: int) -> str:
            return f"{part / whole:.0%}" if whole else "-"

        # Ties go to the lower label.
        by_count = sorted(self._counts.items(), key=lambda item: (item[1], -item[0][1]))
        mistakes = {label: f"{self._classes[other]} ({count})" for (label, other), count in by_count if label != other}
        width = max(map(len, ["class", *self._classes]))
        lines = [f"{'':>4}  {'class':<{width}}  pictures  recall  precision  most often mistaken for"]
        for label, name in enumerate(self._classes):
            right, total = self._counts[label, label], self._totals[label]
            scores = f"{total:>8}  {percent(right, total):>6}  {percent(right, self._chosen[label]):>9}"
            lines.append(f"{label + 1:>4}  {name:<{width}}  {scores}  {mistakes.get(label, '')}".rstrip())
        return "\n".join(lines)

    def picture(self) -> Image.Image:
        """A row for each true class. The darker a cell, the larger its share of the row."""
        size = min(len(self._classes), MOST_CELLS)
        matrix = np.zeros((size, size), np.int64)
        for (label, prediction), count in self._counts.items():
            matrix[label * size // len(self._classes), prediction * size // len(self._classes)] += count
        shares = matrix / matrix.sum(axis=1, keepdims=True).clip(1)
        colours = 255 + np.sqrt(shares)[..., None] * (BLUE - 255)  # the root keeps rare mistakes visible
        cell = max(CELL, 480 // size) if size <= MOST_LABELLED else MOST_CELLS // size
        cells = Image.fromarray(colours.round().astype(np.uint8)).resize([size * cell] * 2, Image.Resampling.NEAREST)
        if size > MOST_LABELLED:
            return cells

        font, line = ImageFont.load_default(FONT_SIZE), 2 * FONT_SIZE
        names = [f"{_drawable(name)}  {label + 1}" for label, name in enumerate(self._classes)]
        left, top = round(max(map(font.getlength, [*names, "true class"]))) + line, 2 * line
        picture = Image.new("RGB", (left + cells.width + FONT_SIZE, top + cells.height + FONT_SIZE), "white")
        picture.paste(cells, (left, top))
        draw = ImageDraw.Draw(picture)
        draw.rectangle((left - 1, top - 1, left + cells.width, top + cells.height), outline="lightgrey")
        draw.text((left + cells.width / 2, line / 2), "predicted class", "dimgrey", font, anchor="mm")
        draw.text((left - line / 3, top - line / 2), "true class", "dimgrey", font, anchor="rm")
        for label, name in enumerate(names):
            middle = (label + 0.5) * cell
            draw.text((left - line / 3, top + middle), name, "black", font, anchor="rm")
            draw.text((left + middle, top - line / 2), str(label + 1), "black", font, anchor="mm")
        for (label, prediction), count in self._counts.items():
            place = left + (prediction + 0.5) * cell, top + (label + 0.5) * cell
            draw.text(place, str(count), "white" if shares[label, prediction] > 0.35 else "black", font, anchor="mm")
        return picture


def _drawable(name: str) -> str:
    """Pillow's own font has only ASCII letters. A class in another script goes by its number in the table."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    text = " ".join(letters.split())
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 3]}..."
