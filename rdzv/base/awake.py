"""Keeping a Windows PC from sleeping. Windows counts only the keyboard and the mouse as use, not a busy GPU."""

import ctypes
import sys

from rdzv.base.console import say

ES_CONTINUOUS, ES_SYSTEM_REQUIRED = 0x80000000, 0x00000001


def keep_awake() -> None:
    """For as long as the calling thread lives. The screen may still turn off."""
    if sys.platform == "win32":
        flags = ctypes.c_uint32(ES_CONTINUOUS | ES_SYSTEM_REQUIRED)
        if not ctypes.windll.kernel32.SetThreadExecutionState(flags):
            say("Warning: Windows may put this PC to sleep. To prevent that: powercfg /change standby-timeout-ac 0")
