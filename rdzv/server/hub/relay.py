"""The hub's side of the relay. It sums and copies for a group of workers, piece by piece, and keeps nothing."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError

from rdzv.base.errors import RdzvError
from rdzv.base.timeouts import timeouts
from rdzv.formats.relay_frames import DONE, HEADER_BYTES, PIECE_BYTES, Header

MOST_ROOMS = 128  # a pipeline takes two for each pair of neighbours
MOST_WORKERS = 64


class Relay:
    def __init__(self) -> None:
        self._rooms: dict[str, _Room] = {}

    async def up(self, request: web.Request) -> web.Response:
        room, rank = self._enter(request)
        await room.take_part(room.ups, rank, request)
        return web.Response(status=204)

    async def down(self, request: web.Request) -> web.StreamResponse:
        room, rank = self._enter(request)
        response = room.responses.setdefault(rank, web.StreamResponse())
        if response.prepared:
            raise RdzvError(f"rank {rank} is taken")
        await response.prepare(request)
        await room.take_part(room.downs, rank, request)
        return response

    async def close(self, _: web.Application) -> None:
        for room in self._rooms.values():
            room.task.cancel()

    def _enter(self, request: web.Request) -> tuple["_Room", int]:
        name, size, rank = request.match_info["room"], int(request.match_info["size"]), int(request.match_info["rank"])
        if not rank < size <= MOST_WORKERS:
            raise RdzvError(f"it relays for groups of up to {MOST_WORKERS} workers")
        if name not in self._rooms:
            if len(self._rooms) >= MOST_ROOMS:
                raise RdzvError(f"it relays for up to {MOST_ROOMS} groups at a time")
            self._rooms[name] = _Room(size)
            self._rooms[name].task.add_done_callback(lambda _: self._rooms.pop(name))
        if self._rooms[name].size != size:
            raise RdzvError("that group has another size")
        return self._rooms[name], rank


class _Room:
    """One group's streams. When any of them ends, all the others are ended, which tells the workers to regroup."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ups: dict[int, web.Request] = {}
        self.downs: dict[int, web.Request] = {}
        self.responses: dict[int, web.StreamResponse] = {}
        self._is_full = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    async def take_part(self, streams: dict[int, web.Request], rank: int, request: web.Request) -> None:
        if streams.setdefault(rank, request) is not request:
            raise RdzvError(f"rank {rank} is taken")
        if len(self.ups) == len(self.downs) == self.size:
            self._is_full.set()
        await asyncio.wait([self.task])

    async def _run(self) -> None:
        work = asyncio.create_task(self._work())
        try:
            # The work may be waiting on a worker whose cable is out, and would never notice that the rest have left.
            while not work.done() and all(each.transport for each in [*self.ups.values(), *self.downs.values()]):
                await asyncio.wait([work], timeout=1)
            await asyncio.wait([work], timeout=timeouts.relay_linger if self._is_full.is_set() else 0)
        finally:
            work.cancel()

    async def _work(self) -> None:
        with suppress(OSError, EOFError, ValueError, HttpProcessingError, web.RequestPayloadError):
            await asyncio.wait_for(self._is_full.wait(), timeouts.relay_arrival)
            while True:
                await self._operate()

    async def _operate(self) -> None:
        ranks = range(self.size)
        # One at a time: the other streams go on filling their buffers meanwhile.
        (header,) = {Header.unpack(await self._read(rank, HEADER_BYTES), self.size) for rank in ranks}
        for offset in range(0, header.size, PIECE_BYTES):
            size = min(PIECE_BYTES, header.size - offset)
            result = add([await self._read(rank, size) for rank in filter(header.gives, ranks)], header.dtype)
            for rank in filter(header.takes, ranks):
                await self.responses[rank].write(result)
        for rank in ranks:
            await self.responses[rank].write(DONE)

    async def _read(self, rank: int, size: int) -> bytes:
        return await self.ups[rank].content.readexactly(size)


@np.errstate(all="ignore")  # a gradient may overflow, which is for the workers to notice
def add(terms: Sequence[bytes], dtype: str) -> bytes:
    if len(terms) == 1:
        return terms[0]
    if dtype != "bfloat16":
        return reduce(np.add, (np.frombuffer(term, dtype) for term in terms)).tobytes()
    # numpy lacks bfloat16, which is the upper half of a float32. A tie rounds to the even neighbour.
    widened = ((np.frombuffer(term, np.uint16).astype(np.uint32) << 16).view(np.float32) for term in terms)
    bits = reduce(np.add, widened).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
