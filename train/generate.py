"""Chat with a model of `task=chat`, or continue a text with one of `task=text`.

python train/generate.py RUN "Turn the kitchen light off"
python train/generate.py RUN
python train/generate.py weights.safetensors "Once upon a time"
"""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

import torch
from safetensors.torch import load_file
from torch import Tensor

import rdzv
from train.preparation.trained import add_run_options, find_trained
from train.preparation.weights import load_weights
from train.tasks.chat.talking import Talk
from train.tasks.gpt import GPT
from train.tasks.pretrained import find_base
from train.tasks.text import SIZES

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # they would steer the terminal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", help="a file from `rdzv export`, or a run's name")
    parser.add_argument("prompt", nargs="?", help="without it, a chat reads one message from each line that you type")
    parser.add_argument("--temperature", type=float, default=0.8, help="lower is tamer; a chat also takes 0")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--bytes", type=int, default=500, help="for a text: how many to add")
    parser.add_argument("--tokens", type=int, default=512, help="for a chat: the most in one answer")
    parser.add_argument("--system", help="for a chat: the system prompt")
    add_run_options(parser)
    arguments = parser.parse_intermixed_args()  # an option may stand before the prompt
    if not 0 <= arguments.temperature < float("inf"):
        parser.error("--temperature must be above 0, or 0 for a chat")
    if arguments.tokens < 1:
        parser.error("--tokens must be 1 or more")

    trained = find_trained(arguments.weights, arguments)
    if trained.metadata.get("task") == "chat":
        talk = Talk(trained, find_base(trained.metadata, arguments.base), arguments.system)
        seed(arguments.seed)
        for message in typed_messages() if arguments.prompt is None else [arguments.prompt]:
            show(talk.reply(message, arguments.tokens, arguments.temperature))
    elif arguments.temperature == 0:
        parser.error("--temperature must be above 0")
    else:
        model = load_gpt(load_file(trained.path), trained.name)
        seed(arguments.seed)
        prompt = (arguments.prompt or "\n").encode(errors="replace")
        show(model.generate(prompt, arguments.bytes, arguments.temperature).decode(errors="replace"))


def load_gpt(weights: dict[str, Tensor], source: str) -> GPT:
    context, width = weights["positions.weight"].shape if "positions.weight" in weights else (0, 0)
    size = next((size for size in SIZES.values() if size[1] == width), None)
    if size is None:
        raise rdzv.RdzvError(f"{source} is not a model of task=text or task=chat.")
    model = GPT(*size, context, dropout=0).to(rdzv.pick_device()).eval()
    load_weights(model, weights, source)
    return model


def seed(value: int | None) -> None:
    if value is not None:
        torch.manual_seed(value)


def typed_messages() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        print("Type a message. Ctrl-C ends the chat.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if message := input("> " if is_terminal else "").strip():
                yield message


def show(text: str) -> None:
    encoding = sys.stdout.encoding  # which may lack some letters
    print(CONTROL_CHARACTERS.sub("?", text).encode(encoding, "replace").decode(encoding), flush=True)


if __name__ == "__main__":
    rdzv.explain_errors()
    main()
