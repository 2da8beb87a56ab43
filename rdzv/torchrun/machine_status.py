"""This machine's memory and cards, as they are now."""

import time
from functools import lru_cache

import psutil

from rdzv.installation import ask_driver
from rdzv.membership.records import Member
from rdzv.membership.status import Gpu, Machine

GPU_EVERY_SECONDS = 10  # each reading starts a program


def read_machine(me: Member) -> Machine:
    memory = psutil.virtual_memory()
    return Machine(
        name=me.name,
        address=me.address,
        system=me.place.system,
        memory_used_mb=(memory.total - memory.available) >> 20,
        memory_mb=memory.total >> 20,
        gpus=_gpus(time.monotonic() // GPU_EVERY_SECONDS),
    )


@lru_cache(maxsize=1)
def _gpus(period: float) -> list[Gpu]:
    def number(text: str) -> float | None:
        return float(first) if (first := text.partition(" ")[0]).isdigit() else None  # or it says [N/A]

    rows = ask_driver("memory.used,memory.total,temperature.gpu,name")
    return [
        Gpu(
            name=row["name"],
            memory_used_mb=number(row["memory.used"]),
            memory_mb=number(row["memory.total"]),
            celsius=number(row["temperature.gpu"]),
        )
        for row in rows
    ]
