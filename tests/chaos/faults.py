"""The faults. Each gets two PCs that are training, checks that it took effect, and then mends what it broke.

None waits for the cluster to be whole again, so the next fault often meets a node that is still starting.
"""

import re
import time
from functools import partial

import psutil

from tests.harness.processes import is_alive, until
from tests.workload.job import arm

PLACES = ("reduction", "evaluation", "save", "regroup", "heal", "merge")


def kill_worker(cluster, victim, other, random):
    node = cluster.nodes[victim]
    restarts = node.count("killed by SIGKILL")
    node.workers()[0].kill()
    node.expect("killed by SIGKILL", times=restarts + 1)


def kill_node(cluster, victim, other, random):
    cluster.nodes[victim].kill()
    cluster.working(1, without=[victim])
    cluster.start(victim)


def ctrl_c(cluster, victim, other, random):
    cluster.nodes[victim].ctrl_c()
    assert "Stopped." in cluster.nodes[victim].wait("failure")
    cluster.start(victim)


def pull_cable(cluster, victim, other, random):
    victim.port.pull_cable()
    cluster.working(1, without=[victim])
    victim.port.plug_cable()


def freeze(cluster, victim, other, random):
    cluster.nodes[victim].freeze()
    cluster.working(1, without=[victim])
    cluster.nodes[victim].thaw()


def stutter(cluster, victim, other, random):
    """About as long as a lease, so that eviction and return race."""
    worker = cluster.nodes[victim].workers()[0]
    cluster.nodes[victim].freeze()
    until(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")
    time.sleep(random.uniform(1, 3))
    cluster.nodes[victim].thaw()


def partition(cluster, victim, other, random):
    def uses(transport):
        return re.findall(r"Using (Gloo|the relay)", cluster.nodes[victim].output)[-1] == transport

    until(partial(uses, "Gloo"), cluster.tails)  # an earlier partition may only just have ended
    victim.port.drop_packets_to(other.port)
    until(partial(uses, "the relay"), cluster.tails)
    cluster.working(2)
    victim.port.pass_packets_to(other.port)


def hang(cluster, victim, other, random):
    _spring(cluster, victim, "hang")
    cluster.working(1, without=[victim])
    (victim.folder / "release").write_text("yes")


def die_during(place, cluster, victim, other, random):
    needs_a_regroup = place in ("regroup", "heal")

    def provoke():
        cluster.nodes[other].freeze()
        cluster.working(1, without=[other])
        cluster.nodes[other].thaw()

    _spring(cluster, victim, place, provoke if needs_a_regroup else None)


def mac_sleeps(cluster, victim, other, random):
    coordinator = cluster.lab.coordinator
    coordinator.freeze()
    until(lambda: coordinator.children("etcd")[0].status() == psutil.STATUS_STOPPED, "etcd to stop")
    time.sleep(random.uniform(1, 5))
    coordinator.thaw()


def kill_etcd(cluster, victim, other, random):
    coordinator = cluster.lab.coordinator
    restarts = coordinator.count("etcd has stopped")
    coordinator.children("etcd")[0].kill()
    coordinator.expect("etcd has stopped", times=restarts + 1)


def wipe_etcd(cluster, victim, other, random):
    etcd = cluster.lab.coordinator.children("etcd")[0]
    cluster.lab.coordinator.kill()
    assert not is_alive(etcd)
    cluster.lab.serve()


def lose_node_while_mac_is_away(cluster, victim, other, random):
    misses_it = "No answer from (etcd|the hub)"  # the hub, if the node was loading a checkpoint
    told = cluster.nodes[other].count(misses_it)
    cluster.lab.coordinator.kill()
    cluster.nodes[victim].kill()
    cluster.nodes[other].expect(misses_it, times=told + 1)
    cluster.lab.serve()
    cluster.start(victim)


def two_at_once(cluster, victim, other, random):
    other.port.pull_cable()
    kill_worker(cluster, victim, other, random)
    cluster.working(1, without=[other])
    other.port.plug_cable()


def power_cut(cluster, victim, other, random):
    processes = [*cluster.nodes.values(), cluster.lab.coordinator]
    for process in processes:
        process.freeze()
    for process in processes:
        process.kill()
    assert not cluster.lab.survivors()
    cluster.start_everything()


def _spring(cluster, victim, place, provoke=None):
    node = cluster.nodes[victim]
    before = node.count(f"TRAP {place}")
    arm(victim, place)
    if provoke:
        provoke()
    node.expect(f"TRAP {place}", times=before + 1)


FAULTS = {
    **{
        fault.__name__: fault
        for fault in (
            *(kill_worker, kill_node, ctrl_c, pull_cable, freeze, stutter, partition, hang),
            *(mac_sleeps, kill_etcd, wipe_etcd, lose_node_while_mac_is_away, two_at_once, power_cut),
        )
    },
    **{f"die_in_{at}": partial(die_during, at) for at in PLACES},
}
