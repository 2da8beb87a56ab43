"""Running out of memory, as a message that says what to change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import rdzv
from train.config import TrainerConfig

# Only CUDA's own allocator has an exception for it.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_STATUS_ALLOC_FAILED")


@contextmanager
def explaining_out_of_memory(config: TrainerConfig, holds_batches: bool) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        micro_batch = min(config.micro_batch, config.global_batch)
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
