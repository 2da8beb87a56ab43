"""Running out of memory: a smaller micro-batch where that helps, and else a message that says what to change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch.nn.modules.module import register_module_forward_hook

import rdzv
from train.config import Config
from train.preparation.run_setup import AnyLoader

GPU_MEMORY_TO_USE, HOST_MEMORY_TO_USE = 0.95, 0.7  # of what is free, in the search for a micro-batch size
# Only CUDA's own allocator has an exception for it.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def halve_micro_batch(loader: AnyLoader, samples: int) -> bool:
    """Whether it could be made smaller. `samples`: those of the whole batch."""
    size, smallest = min(loader.micro_batch, samples), 2 if loader.pairs_lone_samples else 1
    if size <= smallest:
        return False
    loader.micro_batch = max(smallest, size // 2)
    rdzv.say(f"Out of memory with micro-batches of {size}. This worker goes on with {loader.micro_batch}.")
    return True


@contextmanager
def repeating_if_out_of_memory(step: rdzv.Step, loader: AnyLoader) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (is_out_of_memory(error) and halve_micro_batch(loader, loader.samples_in(step))):
            raise
        step.repeat()


@contextmanager
def explaining_out_of_memory(config: Config, holds_batches: bool) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        trainer = config.trainer
        is_fixed = config.parallel.mode != "data"  # else it has been halved already
        micro_batch = min(int(trainer.micro_batch), trainer.global_batch) if is_fixed else 1
        if holds_batches and micro_batch > 1:
            advice = (
                f"Try trainer.micro_batch={micro_batch // 2} on every node. "
                "The run resumes where it was, and each step still trains on the same samples."
            )
        else:
            advice = (
                "A smaller batch cannot help. Close other programs that use the memory, or make the model smaller. "
                "For task=chat, docs/fine-tuning.md says what fits."
            )
        raise rdzv.RdzvError(f"Out of memory: {str(error).splitlines()[0][:300]}\n{advice}") from error


@contextmanager
def memory_limit(device: torch.device, reserved: int) -> Iterator[None]:
    """Without one, Windows' driver would move a GPU's tensors to slow host memory, and a host would swap."""
    if device.type == "cuda":
        before, (free, total) = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.mem_get_info(device)
        room = min(before * total, GPU_MEMORY_TO_USE * (free + torch.cuda.memory_reserved(device)))
        torch.cuda.set_per_process_memory_fraction(max(0.0, room - reserved) / total, device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, device)
            torch.cuda.empty_cache()
        return
    floor = (1 - HOST_MEMORY_TO_USE) * psutil.virtual_memory().available + reserved

    def check(*_: object) -> None:
        if psutil.virtual_memory().available < floor:
            raise torch.OutOfMemoryError

    with register_module_forward_hook(check):
        yield
