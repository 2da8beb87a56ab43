"""A LAN of network namespaces on one bridge, which touches no real network."""

import secrets
import shutil
import subprocess
from functools import cache

from tests.harness import tools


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

    def plug_in(self, behind_nat=False):
        self.ports.append(Port(self.switch, len(self.ports) + 1))
        if behind_nat:
            router = self.ports[-1]
            run("ip", "-n", router.namespace, "link", "add", "bridge", "up", "type", "bridge")
            run("ip", "-n", router.namespace, "address", "add", "172.20.0.1/24", "dev", "bridge")
            router.inside("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
            router.filter("type nat hook postrouting priority 100; oifname lan0 masquerade")
            self.ports.append(Port(router.namespace, len(self.ports) + 1, network="172.20.0"))
            run("ip", "-n", self.ports[-1].namespace, "route", "add", "default", "via", "172.20.0.1")
        return self.ports[-1]

    def close(self):
        for namespace in [*(port.namespace for port in self.ports), self.switch]:
            run("ip", "netns", "delete", namespace)


class Port:
    """One host's place on the LAN."""

    def __init__(self, switch, number, network="10.77.0"):
        self.namespace = f"{switch}-{number}"
        self.address = f"{network}.{number}"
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

    def drop_inbound(self, verdict="drop"):
        """As a PC's firewall does: answers to its own connections still come in."""
        self.filter(f"type filter hook input priority 0; iifname lan0 tcp flags syn / syn,ack {verdict}")

    def allow_inbound(self):
        self.inside("nft", "flush", "ruleset")

    def lose_port(self, port, verdict):
        self.filter(f"type filter hook output priority 0; tcp dport {port} {verdict}", table="ports")

    def regain_ports(self):
        self.inside("nft", "delete", "table", "ip", "ports")

    def add_useless_adapter(self):
        """As a VPN's or a virtual machine's, it holds the default route and leads nowhere."""
        self._ip("link", "add", "vpn0", "up", "type", "veth", "peer", "vpn1")
        self._ip("link", "set", "vpn1", "up")
        self._ip("address", "add", "10.8.0.2/24", "dev", "vpn0")
        self._ip("route", "add", "default", "via", "10.8.0.1")

    def add_useless_address(self):
        """The adapter lists it first, as on Windows it lists its IPv6 address, and no other machine has a way to it."""
        self._ip("address", "flush", "dev", "lan0")
        self._ip("address", "add", "10.99.0.1/24", "dev", "lan0")
        self._ip("address", "add", f"{self.address}/24", "dev", "lan0")

    def change_address(self):
        """As a new DHCP lease does."""
        network, _, number = self.address.rpartition(".")
        self._ip("address", "flush", "dev", "lan0")
        self.address = f"{network}.{(int(number) + 100) % 250}"
        self._ip("address", "add", f"{self.address}/24", "dev", "lan0")

    def silence_closed_ports(self):
        """As Windows' firewall does. Only the reset that answers a dial has the sequence number 0."""
        self.filter("type filter hook output priority 0; tcp sequence 0 tcp flags & rst == rst drop", table="stealth")

    def filter(self, chain, table="test"):
        self.inside(tools.from_debian("nft", "nftables"), f"table ip {table} {{ chain only {{ {chain}; }}; }}")

    def inside(self, *command):
        run("ip", "netns", "exec", self.namespace, *command)

    def limit(self, rate, both_ways=False):
        shaping = ["tbf", "rate", rate, "burst", "72k", "latency", "50ms"]
        run("tc", "-n", self.namespace, "qdisc", "replace", "dev", "lan0", "root", *shaping)
        if both_ways:
            run("tc", "-n", self._switch, "qdisc", "replace", "dev", self._name, "root", *shaping)

    def splice(self, near, far):
        """Lead the cable through two tap devices in the switch's namespace, which some program joins."""
        switch = ("ip", "-n", self._switch, "link")
        run(*switch, "add", f"splice{self._name}", "up", "type", "bridge")
        for device, bridge in [(self._name, f"splice{self._name}"), (near, f"splice{self._name}"), (far, "bridge")]:
            run(*switch, "set", device, "master", bridge, "up")

    def _ip(self, *arguments):
        run("ip", "-n", self.namespace, *arguments)
