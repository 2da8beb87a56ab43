"""The whole model as the task builds it, with its weights in a temporary file and not in memory.

Building it on the meta device would need a hook that initialises each shard, and would give other first weights than
`parallel=data` does. This way any `build_model` works unchanged.
"""

import copy
import math
import mmap
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

import rdzv
from train.config import Config
from train.preparation.weights import load_weights, read_weights
from train.task import CheckedTask

FILE_BYTES = 64 << 20  # at least; a file for each parameter would use up a process's handles
ALIGNMENT = 64


class OffloadedModel:
    def __init__(self, config: Config, task: CheckedTask) -> None:
        self.on_disk = disk = _DiskStorage(Path(config.output_dir).expanduser())
        self.first_weights = None
        torch.manual_seed(config.seed)
        with disk, register_module_parameter_registration_hook(lambda _, __, parameter: disk.take(parameter)):
            self.model = task.build_model()
        with disk:
            for parameter in self.model.parameters():
                is_widened = config.trainer.precision == "fp64" and parameter.is_floating_point()
                disk.take(parameter, torch.float64 if is_widened else None)
            if config.trainer.precision == "fp64":
                self.model.double()  # for its buffers
            if source := config.trainer.init_from:
                weights, self.first_weights = read_weights(source, config.output_dir)
                load_weights(self.model, weights, source)

    def copy(self, place: Callable[[Tensor], Tensor]) -> nn.Module:
        """Another model, with what `place` makes of each parameter and buffer."""
        with self.on_disk:
            made: dict[int, Any] = {id(each): place(each).detach() for each in self.model.buffers()}
            for each in self.model.parameters():
                made[id(each)] = nn.Parameter(place(each).detach(), each.requires_grad)
        return copy.deepcopy(self.model, made)


class _DiskStorage(TorchFunctionMode):
    """Parameters in mapped files. While it is entered, the pages that a torch function has read are released again."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files: list[mmap.mmap] = []
        self._used = 0  # of the last file
        self._addresses: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if hasattr(mmap, "MADV_DONTNEED") and isinstance(result, Tensor | None):  # Windows trims it when it must
            for file in self._files:
                file.madvise(mmap.MADV_DONTNEED)
        return result

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def take(self, parameter: nn.Parameter | None, dtype: torch.dtype | None = None) -> None:
        if parameter is None or nn.parameter.is_lazy(parameter) or parameter.is_meta or not parameter.numel():
            return
        dtype = dtype or parameter.dtype
        if self.holds(parameter) and dtype == parameter.dtype and parameter.is_contiguous():
            return
        size = parameter.numel() * dtype.itemsize
        if not self._files or self._used + size > len(self._files[-1]):
            self._add_file(max(size, FILE_BYTES))
        room = torch.frombuffer(self._files[-1], dtype=dtype, count=parameter.numel(), offset=self._used)
        self._used += math.ceil(size / ALIGNMENT) * ALIGNMENT
        parameter.data = room.view(parameter.shape).copy_(parameter.detach())
        self._addresses.add(parameter.data_ptr())

    def _add_file(self, size: int) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < size:  # a write to a mapped file would end in a signal
                raise OSError(0, "the disk is full")
            with tempfile.TemporaryFile(dir=self._folder) as file:  # it lasts as long as its mapping
                file.truncate(size)
                self._files.append(mmap.mmap(file.fileno(), size))
        except OSError as error:
            raise rdzv.RdzvError(
                f"Cannot keep the model's first weights in {self._folder}: {error.strerror}. "
                "Make room, or choose another output_dir."
            ) from error
        self._used = 0
