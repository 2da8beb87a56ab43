"""A tensor's checksum changes with any change to it, and with nothing else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rdzv.formats import tensor_bytes
from rdzv.formats.tensor_bytes import ROW_BYTES, bytes_of, checksums


def checksum(tensor):
    return checksums({"": tensor})[""]


def swapped(tensor, first, second):
    tensor = tensor.clone()
    tensor[[first, second]] = tensor[[second, first]]
    return tensor


def negated(tensor, *places):
    tensor = tensor.clone()
    tensor[list(places)] *= -1
    return tensor


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_changes_that_keep_a_sum_of_bits_are_seen(dtype):
    row = ROW_BYTES // dtype.itemsize
    tensor = torch.arange(1, 40 * row + 4).remainder(199).add(1).to(dtype)
    variants = [
        tensor,
        swapped(tensor, 0, 1),
        swapped(tensor, 0, row),  # the same place in two rows
        swapped(tensor, 5, -1),
        torch.cat([tensor[row : 2 * row], tensor[:row], tensor[2 * row :]]),
        tensor.flip(0),
        negated(tensor, 1, 3),
        negated(tensor, 1, row + 1),
        tensor.view(1, -1),
        tensor.view({8: torch.int64, 4: torch.int32, 2: torch.float16}[dtype.itemsize]),
    ]
    assert len(set(map(checksum, variants))) == len(variants)


def test_the_layout_in_memory_and_the_size_of_blocks_do_not_count(monkeypatch):
    tensor = torch.randn(3, 301, 703).bfloat16()
    expected = checksum(tensor)
    unaligned = torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view_as(tensor)
    assert checksum(unaligned) == checksum(tensor.permute(2, 0, 1).contiguous().permute(1, 2, 0)) == expected
    for rows in (1, 3, 256):  # a GPU's blocks are larger than a CPU's
        monkeypatch.setattr(tensor_bytes, "HOST_BLOCK_BYTES", rows * ROW_BYTES)
        assert checksum(tensor) == expected


def test_stored_checksums_stay_valid():
    tensors = {"long": torch.arange(100_001, dtype=torch.int32), "one": torch.tensor(True), "none": torch.ones(0, 2)}
    assert checksums(tensors) == {
        "long": "ae8e1943444c04b5127c24a0",
        "one": "0cc8eff781b2c66f2ac39b5c",
        "none": "dad332c88f0278d18e2e9b0c",
    }


@given(st.permutations(range(3)), st.integers(1, 2), st.integers(0, 100), st.integers(1, 200))
def test_any_range_of_bytes_is_that_of_the_contiguous_tensor(order, stride, first, size):
    tensor = torch.arange(120, dtype=torch.int16).view(4, 5, 6).permute(order)[..., ::stride]
    assert bytes_of(tensor, first, first + size).numpy().tobytes() == tensor.numpy().tobytes()[first : first + size]
