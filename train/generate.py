"""Continue a text with a model of `task=text`.

python train/generate.py weights.safetensors "Once upon a time"
"""

import argparse
import re
import sys

import torch

import rdzv
from train.preparation.weights import load_weights, read_weights
from train.tasks.gpt import GPT
from train.tasks.text import SIZES

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # they would steer the terminal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", help="a file from `rdzv export`, or a run's name")
    parser.add_argument("prompt", nargs="?", default="\n")
    parser.add_argument("--bytes", type=int, default=500, help="how many to add")
    parser.add_argument("--temperature", type=float, default=0.8, help="lower is tamer")
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()
    if not 0 < arguments.temperature < float("inf"):
        parser.error("--temperature must be above 0")

    weights, _ = read_weights(arguments.weights)
    context, width = weights["positions.weight"].shape if "positions.weight" in weights else (0, 0)
    size = next((size for size in SIZES.values() if size[1] == width), None)
    if size is None:
        raise rdzv.RdzvError(f"{arguments.weights} is not a model of task=text.")
    model = GPT(*size, context, dropout=0).to(rdzv.pick_device()).eval()
    load_weights(model, weights, arguments.weights)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    text = model.generate((arguments.prompt or "\n").encode(errors="replace"), arguments.bytes, arguments.temperature)
    encoding = sys.stdout.encoding  # which may lack some letters
    shown = CONTROL_CHARACTERS.sub("?", text.decode(errors="replace"))
    print(shown.encode(encoding, "replace").decode(encoding))


if __name__ == "__main__":
    rdzv.explain_errors()
    main()
