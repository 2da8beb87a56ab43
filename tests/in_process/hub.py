"""The real hub, on a thread. Each node reaches it through a forwarded port of its own, which a test can close."""

import asyncio
from contextlib import suppress

from aiohttp import web

from rdzv.base.addresses import HUB_PORT_OFFSET, LOOPBACK, Endpoint
from rdzv.base.threads import start_thread
from rdzv.client.access import Access
from rdzv.client.hub import Hub
from rdzv.server.hub.app import HubServer


def client_at(port):
    etcd = Endpoint(LOOPBACK, port - HUB_PORT_OFFSET)  # only says where the hub is
    return Hub(Access(endpoints=(etcd,)), etcd)


class ThreadHub:
    def __init__(self, root):
        root.mkdir(parents=True, exist_ok=True)
        self._loop = asyncio.new_event_loop()
        self._thread = start_thread(self._loop.run_forever, "hub")
        self._routes = []
        self.call(self._start(root))

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def new_route(self):
        self._routes.append(route := Route(self))
        return route

    def close(self):
        self.call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, root):
        self._runner = HubServer(root, authority=None).runner()
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0).start()
        self.port = self._runner.addresses[0][1]

    async def _stop(self):
        for route in self._routes:
            route.listener.close()
            await route.set_open(False)
        await self._runner.cleanup()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


class Route:
    def __init__(self, hub):
        self._hub = hub
        self._is_open = True
        self._writers = set()
        self.listener = hub.call(asyncio.start_server(self._forward, LOOPBACK, 0))
        self.client = client_at(self.listener.sockets[0].getsockname()[1])

    def disconnect(self):
        self._hub.call(self.set_open(False))

    def reconnect(self):
        self._hub.call(self.set_open(True))

    async def set_open(self, is_open):
        self._is_open = is_open
        while self._writers and not is_open:
            self._writers.pop().transport.abort()

    async def _forward(self, from_node, to_node):
        with suppress(OSError, asyncio.CancelledError):
            from_hub, to_hub = await asyncio.open_connection(LOOPBACK, self._hub.port)
            self._writers |= {to_node, to_hub}
            await self.set_open(self._is_open)
            await asyncio.gather(_copy(from_node, to_hub), _copy(from_hub, to_node))


async def _copy(reader, writer):
    with suppress(OSError):
        while piece := await reader.read(1 << 16):
            writer.write(piece)
            await writer.drain()
    writer.close()
