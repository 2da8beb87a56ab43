"""Telling the workers of an ordinary script at which address Gloo and NCCL must listen."""

import os
from pathlib import Path

from rdzv.base.addresses import adapter_with

ADAPTER_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
STARTUP = Path(__file__).with_name("startup")


class Binding:
    """An adapter's name is not enough for Gloo, which takes its first address: on Windows, an IPv6 one.

    A variable that the user has set is left alone.
    """

    def __init__(self) -> None:
        self._variables = [name for name in ADAPTER_VARIABLES if name not in os.environ]
        self._python_path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))

    def export(self, address: str) -> None:
        if adapter := adapter_with(address):
            os.environ.update(dict.fromkeys(self._variables, adapter))
        os.environ["PYTHONPATH"] = self._python_path
        if "GLOO_SOCKET_IFNAME" in self._variables:
            os.environ["RDZV_GLOO_ADDRESS"] = address
