"""The three roles in bench/relay.py.

stream                          serves zeros over plain TCP
time HOST                       reads them, and prints the bytes a second
sum ENDPOINT RANK WORKERS MB    prints the seconds of a sum through the relay
"""

import socket
import statistics
import sys
import timeit
from contextlib import suppress

from rdzv.base.link_timing import bytes_per_second

PORT = 5201


def stream() -> None:
    listener = socket.create_server(("", PORT))
    print("listening", flush=True)
    with suppress(ConnectionError), listener.accept()[0] as connection:
        while True:
            connection.sendall(bytes(1 << 20))


def time_sums(endpoint: str, rank: int, workers: int, megabytes: int) -> float:
    import torch

    from rdzv.client.hub import Hub
    from rdzv.client.pairing.discovery import discover, given_access
    from rdzv.group.relay import RelayGroup

    access, tensor = discover(given_access(endpoint)), torch.zeros(250_000 * megabytes)
    group = RelayGroup(Hub(access, access.endpoints[0]), "be", rank, list(map(str, range(workers))), lambda _: None)

    def once() -> None:
        group.start_sum(tensor)
        group.wait()

    group.gather(None)
    return statistics.median(timeit.repeat(once, number=1, repeat=3 if megabytes > 100 else 5))


if sys.argv[1] == "stream":
    stream()
elif sys.argv[1] == "time":
    print(bytes_per_second(socket.create_connection((sys.argv[2], PORT)).recv, 3))
else:
    print(time_sums(sys.argv[2], rank=int(sys.argv[3]), workers=int(sys.argv[4]), megabytes=int(sys.argv[5])))
