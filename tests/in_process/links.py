"""Cutting a node off from its peers. Probes to and from it go unanswered, and its Gloo operations are held back."""

import time
from collections import deque
from contextvars import ContextVar
from functools import partial

from rdzv.group import gloo
from rdzv.health import prober
from rdzv.health.probe_server import Reply

this_node = ContextVar("this_node")
"""rdzv's threads inherit it from the worker that starts them."""

PROBE_PATIENCE_SECONDS = 60  # so that only a cut, and never a busy machine, makes a probe fail


def install(monkeypatch, node_at_port):
    real_probe, real_gloo_group = prober.probe, gloo.gloo_group

    def probe(member_id, endpoint, timeout):
        if any(each and each.is_cut_off for each in (this_node.get(), node_at_port(endpoint.port))):
            return Reply("silent")
        return real_probe(member_id, endpoint, PROBE_PATIENCE_SECONDS)

    def gloo_group(*arguments):
        this_node.get().reach("connecting Gloo")
        return _Gloo(real_gloo_group(*arguments), this_node.get())

    monkeypatch.setattr(prober, "probe", probe)
    monkeypatch.setattr(gloo, "gloo_group", gloo_group)


class _Gloo:
    def __init__(self, inner, node):
        self._inner, self._node, self._held = inner, node, deque()

    def __getattr__(self, operation):
        def start(*arguments):
            self._held.append(work := _Work(self, partial(getattr(self._inner, operation), *arguments)))
            self.release()
            return work

        return start

    def release(self):
        while self._held and not self._node.is_cut_off:
            self._held.popleft().launch()


class _Work:
    def __init__(self, group, start):
        self._group, self._start, self._inner = group, start, None

    def launch(self):
        self._inner, self._start, self._group = self._start(), None, None

    def is_completed(self):
        return self._inner is not None and self._inner.is_completed()

    def wait(self, *timeout):
        if self._group:
            self._group.release()
        if self._inner:
            return self._inner.wait(*timeout)
        time.sleep(timeout[0].total_seconds())
        raise RuntimeError("timed out")
