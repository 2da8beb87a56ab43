"""Counting the bytes of state that travel in a run on threads."""

from collections import Counter

from rdzv.client.hub import Hub
from rdzv.group.transfer import PackedTensors
from tests.in_process.links import this_node


def count_traffic(monkeypatch):
    """Gives a counter with the keys "upload", ("download", node) and ("heal", node). Buffers count as healed."""
    counts = Counter()
    request, open_packed = Hub._request, PackedTensors.open

    def counted_request(hub, method, path, *arguments, **options):
        response = request(hub, method, path, *arguments, **options)
        if "/incoming/" in path:
            counts["upload"] += len(options["body"])
        elif "/checkpoints/" in path:
            counts["download", this_node.get().name] += len(response.data)
        return response

    def counted_open(packed):
        counts["heal", this_node.get().name] += packed.size
        return open_packed(packed)

    monkeypatch.setattr(Hub, "_request", counted_request)
    monkeypatch.setattr(PackedTensors, "open", counted_open)
    return counts
