"""Predict with the trees of train/trees.py, or classify pictures with a run of task=images.

python train/predict.py RUN new_rows.csv predictions.csv
python train/predict.py RUN new_photos/ another.jpg predictions.csv
"""

import argparse
import csv
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import rdzv
from train.boosting.libraries import require_installed, use_library
from train.boosting.stored import read_stored_file
from train.preparation.trained import Trained, add_run_options, find_trained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", help="a file from `rdzv export`, or a run's name")
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="input",
        help="for trees: a CSV or Parquet file with the columns of the training data\nfor images: pictures and folders",
    )
    parser.add_argument("output", type=Path, help="a CSV file that does not exist yet")
    add_run_options(parser)
    for_trees = parser.add_argument_group("for trees")
    for_trees.add_argument("--decimal", choices=".,", help="as data.decimal")
    for_trees.add_argument("--encoding", help="as data.encoding")
    for_trees.add_argument("--date-format", help="as data.date_format")
    for_trees.add_argument("--totals", choices=["auto", "keep"], default="auto", help="as data.totals")
    arguments = parser.parse_args()

    trained = find_trained(arguments.run, arguments)
    if trained.metadata.get("task") == "chat":
        raise rdzv.RdzvError(f"{trained.name} is a chat model. To talk to it: python train/generate.py {trained.name}")
    if trained.metadata.get("task") == "images":
        _predict_pictures(trained, arguments)
    else:
        _predict_rows(trained, arguments)


def _predict_pictures(trained: Trained, arguments: argparse.Namespace) -> None:
    from train.tasks.images.predict import classify  # only here: on macOS, torch's OpenMP clashes with that of trees

    output = arguments.output
    if output.exists() or not output.parent.is_dir():  # better found now than after the last picture
        problem = "File exists" if output.exists() else "No such folder"
        raise rdzv.RdzvError(f"Cannot write {output}: {problem}. The last argument names a new CSV file.")
    header, lines = classify(trained, arguments.inputs, arguments.base)
    _write(output, [header, *lines], predictions=sum(bool(line[1]) for line in lines))


def _predict_rows(trained: Trained, arguments: argparse.Namespace) -> None:
    stored = read_stored_file(trained.path, trained.name, wanted="train/trees.py or task=images")
    table, *more = arguments.inputs
    if more:
        raise rdzv.RdzvError(f"Trees predict for one table at a time, but {len(arguments.inputs)} are named.")
    require_installed(stored.library)
    from train.boosting.table import IS_TOTAL, Columns, read_features

    columns = Columns.model_validate_json(stored.columns)
    with tempfile.TemporaryDirectory() as folder:
        options = {name: getattr(arguments, name) for name in ("decimal", "encoding", "date_format", "totals")}
        rows = np.load(read_features(table, columns, Path(folder), **options))
        is_total = np.load(Path(folder, IS_TOTAL))
    if not len(rows):
        raise rdzv.RdzvError(f"{table} has no rows.")
    predictions = use_library(stored.library).predict(stored.booster, rows, list(columns.features.values()))

    header, lines = [columns.target], [[value] for value in predictions.tolist()]
    if classes := columns.classes:
        chances = predictions if predictions.ndim == 2 else np.column_stack([1 - predictions, predictions])
        header += [f"chance of {name}" for name in classes]
        lines = [[classes[row.argmax()], *row.tolist()] for row in chances]
    for row in np.flatnonzero(is_total):  # so that the output still lines up with the table
        lines.insert(row, [""] * len(header))
    _write(arguments.output, [header, *lines], predictions=len(rows))


def _write(output: Path, lines: Sequence[Sequence[object]], predictions: int) -> None:
    try:
        # Excel needs the BOM. On Linux, a file's name may have bytes that are no text.
        with output.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            csv.writer(file).writerows(lines)
    except OSError as error:
        raise rdzv.RdzvError(f"Cannot write {output}: {error.strerror}. Choose another name.") from error
    print(f"Wrote {predictions:,} predictions to {output}")


if __name__ == "__main__":
    rdzv.explain_errors()
    main()
