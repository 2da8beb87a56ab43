"""Carrying a device's tensors through host memory.

Gloo must never see a CUDA tensor: on Windows that crashes the process, and elsewhere it has given wrong sums.
"""

from functools import cache

import torch


class Staged:
    """A tensor and its copy in host memory. A tensor that is already on the host is not copied."""

    def __init__(self, tensor: torch.Tensor, fill: bool = True) -> None:
        """With `fill`, start copying to the host. The copy follows all work that is queued on the device so far."""
        self._tensor = self._host = tensor
        self._copied: torch.cuda.Event | None = None
        if tensor.is_cpu:
            return
        # torch keeps freed pinned memory for reuse, and knows when a copy or an abandoned operation still holds it.
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        if tensor.is_cuda:
            self._stream = _side_stream(tensor.device)
            self._stream.wait_stream(torch.cuda.current_stream(tensor.device))
            tensor.record_stream(self._stream)
        if fill:
            self._copy(self._host, tensor)

    @property
    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def host(self) -> torch.Tensor:
        """Waits until the host copy is filled."""
        self.wait()
        return self._host

    def start_copying_back(self) -> None:
        if self._host is not self._tensor:
            self._copy(self._tensor, self._host)

    def wait(self) -> None:
        if self._copied:
            self._copied.synchronize()

    @torch.no_grad()
    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if not self._tensor.is_cuda:
            target.copy_(source)
            return
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        self._copied = self._stream.record_event()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Copies on their own stream overlap with the GPU's compute."""
    return torch.cuda.Stream(device)
