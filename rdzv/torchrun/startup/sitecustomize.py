"""Has torch's own `init_process_group("gloo")` bind by IP, and logs prints, in a script that need not know of rdzv.
It also hides torchrun from a script that calls `rdzv.elastic`.

The handler puts this folder on its workers' PYTHONPATH, so Python runs this file as it starts. torch is not imported
here, as a script may set variables before it does that.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _AfterTorchDistributed:
    def __init__(self, address: str) -> None:
        self._address = address
        self._adapter = os.environ.get("GLOO_SOCKET_IFNAME")  # the handler's choice, until the script makes its own
        self._is_waiting = True

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch.distributed" or not self._is_waiting:
            return None
        self._is_waiting = False
        spec: Any = find_spec(name)
        self._is_waiting = True  # looking for a module is not yet importing it
        load = spec.loader.exec_module

        def load_and_bind(module: ModuleType) -> None:
            load(module)
            with suppress(ImportError):  # under --no-python, this may be a Python without rdzv
                from rdzv.torch_private import bind_gloo

                bind_gloo(module, self._choose)

        spec.loader.exec_module = load_and_bind
        return spec  # type: ignore[no-any-return]

    def _choose(self) -> str | None:
        return self._address if os.environ.get("GLOO_SOCKET_IFNAME") == self._adapter else None


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ModuleType("sitecustomize"))


if address := os.environ.get("RDZV_GLOO_ADDRESS"):
    sys.meta_path.insert(0, _AfterTorchDistributed(address))
_run_shadowed_sitecustomize()
if os.environ.get("RDZV_ELASTIC") == "1":
    from rdzv.integrations.trainer.launching import act_as_if_alone

    act_as_if_alone()
if "RDZV_JOURNAL" in os.environ:
    with suppress(ImportError):
        from rdzv.base.prints import start_copying

        start_copying()
