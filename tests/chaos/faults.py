"""The faults. Each gets two PCs that are training, checks that it took effect, and then mends what it broke.

None waits for the cluster to be whole again, so the next fault often meets a node that is still starting.
"""

import re
import time
from functools import partial

import psutil

from rdzv.base.addresses import HUB_PORT_OFFSET
from tests.harness.processes import is_alive, until
from tests.workload.job import arm
from tests.workload.run import saved_step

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


def hold_the_gil(cluster, victim, other, random):
    _spring(cluster, victim, "hold the GIL for 3")


def new_address(cluster, victim, other, random):
    node = cluster.nodes[victim]
    before = node.count("address is now")
    victim.port.change_address()
    node.expect("address is now", times=before + 1)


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


def node_disk_full(cluster, victim, other, random):
    disk = cluster.disks[victim]
    _until_a_save_fails(cluster, victim, keep_broken=disk.fill)
    _until_saves_work(cluster, victim, disk.make_room)


def node_disk_read_only(cluster, victim, other, random):
    cluster.disks[victim].make_read_only()
    _until_a_save_fails(cluster, victim)
    _until_saves_work(cluster, victim, cluster.disks[victim].make_writable)


def mac_disk_full(cluster, victim, other, random):
    disk = cluster.disks[cluster.lab.mac]
    _until_curves_wait(victim, keep_broken=disk.fill)
    disk.make_room()


def mac_disk_read_only(cluster, victim, other, random):
    cluster.disks[cluster.lab.mac].make_read_only()
    _until_curves_wait(victim)
    cluster.disks[cluster.lab.mac].make_writable()


def slow_uploads(cluster, victim, other, random):
    for pc in cluster.pcs:
        pc.port.lose_port(cluster.lab.port + HUB_PORT_OFFSET, "limit rate over 200 kbytes/second drop")
    for _ in range(2):  # the first may have been nearly through
        _until_the_mac_has_a_newer_checkpoint(cluster)
    for pc in cluster.pcs:
        pc.port.regain_ports()


def _until_the_mac_has_a_newer_checkpoint(cluster):
    before = saved_step(cluster.lab.mac)
    until(lambda: saved_step(cluster.lab.mac) > before, cluster.tails)


def _until_a_save_fails(cluster, victim, keep_broken=bool):
    node = cluster.nodes[victim]
    before = node.count("Could not save")
    until(lambda: keep_broken() or node.count("Could not save") > before, cluster.tails)
    _until_the_mac_has_a_newer_checkpoint(cluster)


def _until_saves_work(cluster, victim, fix):
    node = cluster.nodes[victim]
    before = node.count("works again")
    fix()
    node.expect("works again", times=before + 1)


def _until_curves_wait(victim, keep_broken=bool):
    def has_waited():
        keep_broken()
        paths = victim.folder.glob("outputs/runs/*/outbox/*.json")  # each name starts with its time
        return any(time.time_ns() - int(path.name.partition("-")[0]) > 3e9 for path in paths)

    until(has_waited, "curves that the Mac does not take")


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
            *(hold_the_gil, new_address),
            *(mac_sleeps, kill_etcd, wipe_etcd, lose_node_while_mac_is_away, two_at_once, power_cut),
            *(node_disk_full, node_disk_read_only, mac_disk_full, mac_disk_read_only, slow_uploads),
        )
    },
    **{f"die_in_{at}": partial(die_during, at) for at in PLACES},
}
