"""An etcd in memory, whose leases lapse only when a test says so. test_etcd.py holds it to the real one."""

import threading
from contextlib import contextmanager
from itertools import count
from queue import SimpleQueue
from types import SimpleNamespace

from rdzv.base.addresses import LOOPBACK, Endpoint
from rdzv.base.errors import Unreachable
from rdzv.client.etcd import Entry


class MemoryEtcdServer:
    def __init__(self):
        self.lock = threading.RLock()
        self.lease_ids = count(1)
        self.watches = []
        self.wipe()

    def wipe(self):
        """As when `make etcd` is started again."""
        with self.lock:
            self.entries, self.leases, self.history = {}, set(), []
            for watch in self.watches:
                watch.cancel()
            self.watches = []

    @property
    def revision(self):
        return 1 + len(self.history)

    def write(self, key, value, lease):
        if lease and lease not in self.leases:
            raise Unreachable("etcd says: requested lease not found")
        created = self.entries[key].created if key in self.entries else self.revision + 1
        self.entries[key] = Entry(value, created, self.revision + 1, lease)
        self._publish([(key, self.entries[key])])

    def remove(self, is_doomed):
        if keys := sorted(key for key, entry in self.entries.items() if is_doomed(key, entry)):
            self.entries = {key: entry for key, entry in self.entries.items() if key not in keys}
            self._publish([(key, None) for key in keys])

    def expire(self, lease):
        with self.lock:
            self.leases.discard(lease)
            self.remove(lambda _, entry: entry.lease == lease)

    def _publish(self, changes):
        self.history.append(changes)
        for watch in self.watches:
            watch.hear(changes)


class MemoryEtcd:
    """One machine's connection, with the methods of `rdzv.client.etcd.Etcd` that the membership protocol uses."""

    endpoint = Endpoint(LOOPBACK, 0)
    access = SimpleNamespace(forget_connections=lambda: None)

    def __init__(self, server):
        self._server = server
        self._is_connected = True
        self._leases, self._watches = [], []

    def read(self, prefix):
        with self._connection() as server:
            return {key: entry for key, entry in server.entries.items() if key.startswith(prefix)}, server.revision

    def put(self, key, value, lease=0):
        with self._connection() as server:
            server.write(key, value, lease)

    def swap(self, key, value, modified, lease=0):
        with self._connection() as server:
            if is_unchanged := modified == (server.entries[key].modified if key in server.entries else 0):
                server.write(key, value, lease)
            return is_unchanged

    def delete(self, prefix):
        with self._connection() as server:
            server.remove(lambda key, _: key.startswith(prefix))

    def grant(self, seconds):
        with self._connection() as server:
            server.leases.add(lease := next(server.lease_ids))
            self._leases.append(lease)
            return lease

    def keep_alive(self, lease, timeout):
        with self._connection() as server:
            return lease in server.leases

    def revoke(self, lease, timeout):
        with self._connection() as server:
            if lease not in server.leases:
                raise Unreachable("etcd says: requested lease not found")
            server.expire(lease)

    def watch(self, prefix, after_revision):
        with self._connection() as server:
            watch = _Watch(prefix)
            for changes in server.history[after_revision - 1 :]:
                watch.hear(changes)
            server.watches.append(watch)
            self._watches.append(watch)
            return watch

    def disconnect(self):
        """Its watches fall silent, and do not end, as when a cable is pulled."""
        with self._server.lock:
            self._is_connected = False
            self._server.watches = [each for each in self._server.watches if each not in self._watches]

    def reconnect(self):
        with self._server.lock:
            if not self._is_connected:
                self._is_connected = True
                for watch in self._watches:
                    watch.cancel()

    def expire(self, lease):
        self._server.expire(lease)

    def expire_leases(self):
        with self._server.lock:
            for lease in self._leases:
                self._server.expire(lease)

    @contextmanager
    def _connection(self):
        with self._server.lock:
            if not self._is_connected:
                raise Unreachable("No answer from etcd.")
            yield self._server


class _Watch:
    def __init__(self, prefix):
        self._prefix = prefix
        self._batches = SimpleQueue()

    def hear(self, changes):
        if wanted := [(key, entry) for key, entry in changes if key.startswith(self._prefix)]:
            self._batches.put(wanted)

    def cancel(self):
        self._batches.put(None)

    def __iter__(self):
        return iter(self._batches.get, None)
