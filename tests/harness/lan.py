"""A LAN of network namespaces on one bridge, which touches no real network."""

import secrets
import shutil
import subprocess
from functools import cache


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


@cache
def can_make_namespaces():
    if not all(map(shutil.which, ["ip", "tc", "unshare"])):
        return False
    name = f"rdzv-{secrets.token_hex(3)}"
    made = subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode == 0
    if made:
        run("ip", "netns", "delete", name)
    return made


class Lan:
    def __init__(self):
        self.switch = f"rdzv-{secrets.token_hex(3)}"
        self.ports = []
        run("ip", "netns", "add", self.switch)
        run("ip", "-n", self.switch, "link", "add", "bridge", "up", "type", "bridge")

    def plug_in(self):
        self.ports.append(Port(self.switch, len(self.ports) + 1))
        return self.ports[-1]

    def close(self):
        for namespace in [*(port.namespace for port in self.ports), self.switch]:
            run("ip", "netns", "delete", namespace)


class Port:
    """One host's place on the LAN."""

    def __init__(self, switch, number):
        self.namespace = f"{switch}-{number}"
        self.address = f"10.77.0.{number}"
        self._switch, self._name = switch, f"port{number}"
        run("ip", "netns", "add", self.namespace)
        run("ip", "-n", switch, "link", "add", self._name, "type", "veth", "peer", "lan0", "netns", self.namespace)
        run("ip", "-n", switch, "link", "set", self._name, "master", "bridge", "up")
        self._ip("address", "add", f"{self.address}/24", "dev", "lan0")
        self._ip("link", "set", "lan0", "up")
        self._ip("link", "set", "lo", "up")

    def pull_cable(self):
        run("ip", "-n", self._switch, "link", "set", self._name, "down")

    def plug_cable(self):
        run("ip", "-n", self._switch, "link", "set", self._name, "up")

    def drop_packets_to(self, other):
        """In this direction only, and in silence: they go to a hardware address that nobody has."""
        self._ip("neighbour", "replace", other.address, "lladdr", "02:00:00:00:00:01", "dev", "lan0")

    def pass_packets_to(self, other):
        self._ip("neighbour", "delete", other.address, "dev", "lan0")

    def limit(self, rate):
        shaping = ["tbf", "rate", rate, "burst", "72k", "latency", "50ms"]
        run("tc", "-n", self.namespace, "qdisc", "replace", "dev", "lan0", "root", *shaping)

    def _ip(self, *arguments):
        run("ip", "-n", self.namespace, *arguments)
