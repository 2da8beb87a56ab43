"""A tensor's bytes, a block at a time, and their checksum. Neither needs a copy of the whole tensor."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

import torch

ROW_BYTES = 64 << 10
HOST_BLOCK_BYTES = 1 << 20  # stays in a CPU's cache
GPU_BLOCK_BYTES = 16 << 20


def bytes_of(tensor: torch.Tensor, first: int, end: int) -> torch.Tensor:
    """Some of the bytes that `tensor.contiguous()` would have, on its device."""
    if tensor.is_contiguous():
        return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)[first:end]
    row_bytes = tensor.nbytes // len(tensor)
    rows = range(first // row_bytes, min(len(tensor), -(-end // row_bytes)))
    if len(rows) <= 2:  # these rows may be far longer than what is wanted of them
        return torch.cat([bytes_of(tensor[n], max(0, first - n * row_bytes), end - n * row_bytes) for n in rows])
    skipped = rows.start * row_bytes
    return bytes_of(tensor[rows.start : rows.stop].contiguous(), first - skipped, end - skipped)


def blocks_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    size = GPU_BLOCK_BYTES if tensor.is_cuda else HOST_BLOCK_BYTES
    for first in range(0, tensor.nbytes, size):
        yield bytes_of(tensor, first, first + size)


def checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Equal for tensors of the same type, shape and bits, on any device. A GPU's tensors stay on the GPU.

    Each 32-bit word of a row is multiplied by a random 64-bit key for its place, and the products are summed. Any
    change to a row, a reordering too, alters that sum, but for a chance of 2^-33 at worst. The sums are then hashed.
    """
    sums = _on_host({path: _row_sums(tensor) for path, tensor in tensors.items()})
    return {
        path: hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode() + sums[path]).hexdigest()[:24]
        for path, tensor in tensors.items()
    }


def _row_sums(tensor: torch.Tensor) -> torch.Tensor:
    device = tensor.device if tensor.is_cuda else torch.device("cpu")  # not every Mac's GPU has 64-bit integers
    sums = torch.zeros(-(-tensor.nbytes // ROW_BYTES), dtype=torch.int64, device=device)
    done = 0
    for block in blocks_of(tensor):
        width = ROW_BYTES if len(block) > ROW_BYTES else len(block) + -len(block) % 4
        if len(block) % width or block.storage_offset() % 4:
            block = torch.cat([block, block.new_zeros(-len(block) % width)])
        rows = block.to(device).view(torch.int32).view(-1, width // 4).long()
        sums[done : done + len(rows)] = rows.mul_(_keys(device)[: width // 4]).sum(1)  # wraps around
        done += len(rows)
    return sums


@cache
def _keys(device: torch.device) -> torch.Tensor:
    """Checkpoints hold checksums, so these must never change."""
    random_bytes = hashlib.shake_128(b"rdzv checksum").digest(2 * ROW_BYTES)
    return torch.frombuffer(bytearray(random_bytes), dtype=torch.int64).to(device)


def _on_host(sums: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    """It waits once for each device, not for each tensor."""
    by_device = defaultdict(list)
    for path, each in sums.items():
        by_device[each.device].append(path)
    found: dict[str, bytes] = {}
    for paths in by_device.values():
        together = torch.cat([sums[path] for path in paths]).cpu().split([len(sums[path]) for path in paths])
        found |= {path: each.numpy().tobytes() for path, each in zip(paths, together, strict=True)}
    return found
