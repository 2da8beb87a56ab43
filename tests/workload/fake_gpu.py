"""A device called `fakegpu`, for machines without a GPU. `python fake_gpu.py SCRIPT ARGUMENTS` gives it to a script.

Its numbers lie in host memory that torch does not know of. So, as with a real GPU, Gloo cannot read them, and an
operation that mixes them with a host tensor fails. With a file `nccl` in the working folder, it also has a stand-in
for NCCL. Each read from the GPU that falls between two micro-batches of a step is reported.
"""

import ctypes
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import backend_registration

import rdzv
from rdzv import torch_private
from rdzv.group import transports
from train.task import CheckedTask

reads = 0


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, content):
        layout = {"strides": content.stride(), "storage_offset": content.storage_offset(), "dtype": content.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, content.shape, device="fakegpu:0", **layout)
        tensor.content = content
        return tensor

    def untyped_storage(self):
        """FSDP frees a layer by resizing it."""
        return self.content.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        global reads
        options = dict(options or {})
        target = options.get("device")
        leaves_gpu = target is not None and target.type != "fakegpu"
        options |= {"device": "cpu"} if target and not leaves_gpu else {}
        on_host = [each for each in _leaves(arguments) if type(each) is torch.Tensor and each.dim()]
        if on_host and operation is not torch.ops.aten.copy_.default:
            raise RuntimeError(f"{operation} was given tensors of two devices")
        result = operation(*_map(_content, arguments), **{name: _map(_content, each) for name, each in options.items()})
        reads += leaves_gpu or isinstance(result, int | float) or bool(on_host and arguments[0].is_cpu)
        if operation._schema.is_mutable:
            return None if result is None else options.get("out", arguments[0])
        return result if leaves_gpu else _map(lambda each: OnGpu(each) if torch.is_tensor(each) else each, result)


def _map(function, value):
    """As torch's `tree_map`, which would take most of each operation's time."""
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    return function(value)


def _leaves(arguments):
    return [leaf for each in arguments for leaf in (each if isinstance(each, list | tuple) else [each])]


def _content(value):
    return value.content if isinstance(value, OnGpu) else value


class Nccl:
    def __init__(self, store, rank, size, timeout):
        self.gloo = torch_private.gloo_group(store, rank, size, "127.0.0.1", timeout)
        self.works = []

    def allreduce(self, tensors, options=None):
        if Path("nccl").read_text() == "broken":
            raise RuntimeError("unhandled system error")
        self.works.append(self.gloo.allreduce([tensors[0].content]))
        return self.works[-1]

    def broadcast(self, tensors, options):
        return self.gloo.broadcast([tensors[0].content], options)

    def abort(self):
        print(f"NCCL aborted after {len(self.works)} sums", flush=True)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Gloo's destructor would block


def _watch_micro_batches():
    backward, loss, seen = rdzv.Step.backward, CheckedTask.loss, {}

    def unwatched(*arguments):
        """The toy's model reads a flag from its batch."""
        global reads
        before, result = reads, loss(*arguments)
        reads = before
        return result

    def watched(step, *arguments, last):
        """In the last backward pass the gradients leave, so that one may read."""
        if seen.setdefault(step, reads) != reads:
            print("READ between micro-batches", flush=True)
        backward(step, *arguments, last=last)

    rdzv.Step.backward, CheckedTask.loss = watched, unwatched


def prepare_for_fsdp():
    """It assigns to a parameter's `data`, which cannot change its class. This makes it swap the two instead."""
    from torch.distributed.fsdp._fully_shard import _fsdp_init

    _fsdp_init.is_traceable_wrapper_subclass = lambda _: True


def install():
    module = backend_registration._DummyBackendModule()
    module.manual_seed = module.manual_seed_all
    module.get_amp_supported_dtype = list
    module.get_rng_state, module.set_rng_state = lambda _: None, lambda *_: None
    for name in ("Stream", "Event", "stream", "current_stream"):
        setattr(module, name, getattr(torch.cpu, name))
    backend_registration._setup_privateuseone_for_python_backend("fakegpu", module)
    library = module.library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("empty.memory_format", lambda size, dtype=None, **_: OnGpu(torch.empty(size, dtype=dtype)))
    library.impl("empty_strided", lambda *shape, dtype=None, **_: OnGpu(torch.empty_strided(*shape, dtype=dtype)))
    library.impl("_copy_from", lambda source, target, *_: (target.content.copy_(source), target)[1])  # torch.tensor's
    torch.__future__.set_swap_module_params_on_conversion(True)  # or tied weights would come apart
    _watch_micro_batches()
    if Path("nccl").exists():
        transports._gpu_id = lambda device: os.getcwd() + os.environ["LOCAL_RANK"] if device.type == "fakegpu" else None
        dist.is_nccl_available = lambda: True
        torch_private.nccl_group = Nccl


if __name__ == "__main__":
    install()
    sys.argv[:] = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
