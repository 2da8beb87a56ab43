"""Starting, supervising and stopping the coordinator's parts."""

import asyncio
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from filelock import FileLock, Timeout

from rdzv.base.addresses import HUB_PORT_OFFSET, LOOPBACK, TENSORBOARD_PORT, Endpoint, free_port
from rdzv.base.awake import keep_awake
from rdzv.base.console import say, warn
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.orphans import OrphanGuard
from rdzv.base.paths import SERVE_ACCESS, SERVE_LOCK
from rdzv.base.start_state import report_state
from rdzv.base.timeouts import timeouts
from rdzv.client.access import Access
from rdzv.client.etcd import Etcd
from rdzv.client.pairing.discovery import discover
from rdzv.server.authority import Authority
from rdzv.server.children import Child
from rdzv.server.disk import disk_trouble
from rdzv.server.etcd_binary import EtcdBinary, environment, find_etcd
from rdzv.server.etcd_command import etcd_command
from rdzv.server.hub.app import HubServer
from rdzv.server.ports import holder_of
from rdzv.server.welcome import welcome

POLL_SECONDS = 0.1
MOST_QUICK_DEATHS = 5
OPEN_FILES = 10240  # the most that older macOS lets a process ask for


@dataclass(frozen=True)
class Options:
    directory: Path
    port: int
    is_open: bool = False
    tensorboard: bool = False
    tensorboard_host: str = LOOPBACK
    tensorboard_port: int = TENSORBOARD_PORT
    reset_pairings: bool = False


class Server:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._etcd_data = options.directory / "etcd"
        self._children: list[Child] = []
        self._must_stop = False

    def stop(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._must_stop = True

    async def serve(self) -> None:
        """Returns after Ctrl-C or `stop`."""
        self._check_port(self._options.port, "etcd")
        self._check_port(self._options.port + HUB_PORT_OFFSET, "the hub")
        _allow_many_open_files()
        async with AsyncExitStack() as stack:
            self._claim_directory(stack)
            self._authority = self._load_authority()
            binary = find_etcd()
            if threading.current_thread() is threading.main_thread():  # only now, so that Ctrl-C ends a download
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, lambda *_: self.stop())
            self._guard = stack.enter_context(closing(OrphanGuard()))
            stack.callback(self._stop_children)
            await self._start_hub(stack)  # before etcd: a node that finds our etcd counts on the hub
            etcd = self._start_etcd(binary)
            tensorboard = self._start_tensorboard() if self._options.tensorboard else None
            keep_awake()  # on Windows
            if caffeinate := shutil.which("caffeinate"):
                self._start("caffeinate", [caffeinate, "-i", "-s", "-w", str(os.getpid())])  # keeps a Mac awake
            self._announce(await self._wait_for(etcd), binary, tensorboard)
            while not self._must_stop:
                self._restart_dead_children(etcd)
                await asyncio.sleep(POLL_SECONDS)
        say("Stopped.")

    def _check_port(self, port: int, service: str) -> None:
        if holder := holder_of(port):
            raise RdzvError(
                f"Port {port}, for {service}, is in use by {holder}.\n"
                f'Stop that, or choose other ports: make etcd ARGS="--port {self._options.port + 100}"'
            )

    def _claim_directory(self, stack: AsyncExitStack) -> None:
        directory = self._options.directory
        try:
            (directory / "runs").mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(directory / SERVE_LOCK, timeout=0))
        except Timeout:
            raise RdzvError(f"Another `rdzv serve` is using {directory}. Stop it, or choose another --dir.") from None
        except OSError as error:
            raise RdzvError(f"Cannot use {directory}: {error.strerror}. Choose another --dir.") from error

    def _load_authority(self) -> Authority | None:
        if self._options.is_open and not self._options.reset_pairings:
            return None
        authority = Authority(self._options.directory, reset=self._options.reset_pairings)
        authority.pair_this_machine()
        return None if self._options.is_open else authority

    async def _start_hub(self, stack: AsyncExitStack) -> None:
        runner = HubServer(self._options.directory, self._authority).runner()
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        tls = self._authority.server_context() if self._authority else None
        await web.TCPSite(runner, "0.0.0.0", self._options.port + HUB_PORT_OFFSET, ssl_context=tls).start()

    def _start_etcd(self, binary: EtcdBinary) -> Child:
        # Live workers restore what matters, and old data can be of a version that this etcd cannot read.
        self._wipe_etcd()
        if trouble := disk_trouble(self._options.directory):
            raise RdzvError(f"{trouble} Or choose another --dir.")
        command = etcd_command(binary, self._etcd_data, self._options.port, self._authority)
        return self._start("etcd", command, environment())

    def _wipe_etcd(self) -> None:
        shutil.rmtree(self._etcd_data / "member", ignore_errors=True)

    def _start_tensorboard(self) -> str:
        host, port = self._options.tensorboard_host, self._options.tensorboard_port
        if holder := holder_of(port):
            taken = port
            port = next((each for each in range(taken, taken + 20) if not holder_of(each)), free_port())
            say(f"Port {taken} is in use by {holder}, so TensorBoard takes {port}.")
        flags = [f"--logdir={self._options.directory / 'runs'}", f"--host={host}", f"--port={port}"]
        # Its fast loader is one more process, which could outlive it.
        self._start("TensorBoard", [sys.executable, "-m", "tensorboard.main", *flags, "--load_fast=false"])
        return f"http://{'localhost' if host in (LOOPBACK, '0.0.0.0') else host}:{port}"

    def _start(self, name: str, command: list[str], env: dict[str, str] | None = None) -> Child:
        log = self._options.directory / "logs" / f"{name.lower()}.log"
        self._children.append(Child(name, command, log, self._guard, env))
        return self._children[-1]

    async def _wait_for(self, etcd: Child) -> Access:
        # Over loopback: a Mac may be unable to reach its own LAN address.
        local = Access(endpoints=(Endpoint(LOOPBACK, self._options.port),))
        deadline = time.monotonic() + timeouts.etcd_start
        while not etcd.has_died and time.monotonic() < deadline:
            try:
                access = await asyncio.to_thread(discover, local)
                await asyncio.to_thread(Etcd(access).read, "/rdzv/ready")
            except Unreachable:
                await asyncio.sleep(POLL_SECONDS)
            else:
                return access
        raise RdzvError(f"etcd did not start. {etcd.log_tail()}")

    def _restart_dead_children(self, etcd: Child) -> None:
        dead = [child for child in self._children if child.has_died]
        if dead and self._must_wait_for_disk(etcd):
            return
        if etcd in dead and etcd.quick_deaths >= MOST_QUICK_DEATHS:
            raise RdzvError(f"etcd keeps stopping. {etcd.log_tail()}")
        for child in dead:
            if child.quick_deaths < MOST_QUICK_DEATHS:
                say(f"{child.name} has stopped. Starting it again.")
                if child is etcd and child.quick_deaths > 1:
                    self._wipe_etcd()  # its data may be what kills it
                child.restart()
            else:
                say(f"{child.name} keeps stopping, so the coordinator goes on without it. {child.log_tail()}")
                self._children.remove(child)

    def _must_wait_for_disk(self, etcd: Child) -> bool:
        """etcd dies on a disk that is full or read-only. The hub stays up meanwhile, and tells the nodes why."""
        if not (etcd.has_died and disk_trouble(self._options.directory)):
            return False
        self._wipe_etcd()  # which may free enough
        etcd.quick_deaths = 0
        if trouble := disk_trouble(self._options.directory):
            warn(f"etcd has stopped. {trouble} It then starts again by itself, and the nodes keep everything so far.")
        return bool(trouble)

    def _stop_children(self) -> None:
        for child in reversed(self._children):
            child.stop()

    def _announce(self, access: Access, binary: EtcdBinary, tensorboard: str | None) -> None:
        options = self._options
        with suppress(OSError):
            (options.directory / SERVE_ACCESS).write_text(access.model_dump_json(), encoding="utf-8")
        code = self._authority.code if self._authority else None
        print(welcome(options.directory, options.port, binary, tensorboard, code), flush=True)
        report_state("ready")


def _allow_many_open_files() -> None:
    """A Mac's terminal allows 256. Each worker holds several connections, and a relayed pipeline many more."""
    if sys.platform != "win32":
        import resource

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= allowed < OPEN_FILES:
            wanted = OPEN_FILES if most == resource.RLIM_INFINITY else min(OPEN_FILES, most)
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
