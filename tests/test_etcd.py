"""What the membership protocol needs of etcd. The real one and the one in memory must both pass."""

import pytest

from rdzv.base.errors import Unreachable
from rdzv.base.threads import in_background
from rdzv.client.etcd import Etcd
from tests.harness.lab import Lab
from tests.harness.processes import until
from tests.in_process.etcd import MemoryEtcd, MemoryEtcdServer

pytestmark = pytest.mark.xdist_group("etcd")  # one server for all of them


@pytest.fixture(scope="module", params=["in memory", "real"])
def server(request, tmp_path_factory):
    if request.param == "in memory":
        yield MemoryEtcd(MemoryEtcdServer())
        return
    lab = Lab(tmp_path_factory.mktemp("etcd"))
    try:
        lab.serve()
        yield Etcd(lab.access())
    finally:
        lab.close()


@pytest.fixture
def etcd(server):
    server.delete("/test")
    return server


def values(etcd, prefix="/test/"):
    return {key: entry.value for key, entry in etcd.read(prefix)[0].items()}


def first_changes(watch, number):
    changes = (change for batch in watch for change in batch)
    return in_background(lambda: [next(changes) for _ in range(number)], "watch").result(60)


def test_reads_and_deletes_go_by_prefix(etcd):
    for key in ("/test/a", "/test/ab", "/test/b", "/tests"):
        etcd.put(key, key[-1].encode())
    assert values(etcd, "/test/a") == {"/test/a": b"a", "/test/ab": b"b"}
    etcd.delete("/test/a")
    assert values(etcd) == {"/test/b": b"b"}


def test_a_key_keeps_its_place_in_the_order_of_arrival_until_it_is_deleted(etcd):
    for key in "aba":
        etcd.put(f"/test/{key}", b"")
    entries, revision = etcd.read("/test/")
    assert entries["/test/a"].created < entries["/test/b"].created < entries["/test/a"].modified == revision
    etcd.delete("/test/a")
    etcd.put("/test/a", b"")
    assert etcd.read("/test/")[0]["/test/a"].created > revision


def test_only_one_swap_from_a_revision_succeeds(etcd):
    assert [etcd.swap("/test/a", value, modified=0) for value in (b"1", b"2")] == [True, False]
    modified = etcd.read("/test/")[0]["/test/a"].modified
    assert [etcd.swap("/test/a", value, modified) for value in (b"3", b"4")] == [True, False]
    assert values(etcd) == {"/test/a": b"3"}


@pytest.mark.parametrize("ending", ["revoked", "lapsed"])
def test_keys_go_with_their_lease_which_then_cannot_be_used(etcd, ending):
    other, lease = etcd.grant(600), etcd.grant(600 if ending == "revoked" else 3)
    etcd.put("/test/moved", b"", lease)
    etcd.put("/test/moved", b"", other)
    etcd.put("/test/held", b"", lease)
    if ending == "revoked":
        assert etcd.keep_alive(lease, timeout=30)
        etcd.revoke(lease, timeout=30)
    elif isinstance(etcd, MemoryEtcd):
        etcd.expire(lease)
    until(lambda: "/test/held" not in values(etcd), "the key to go")
    assert [entry.lease for entry in etcd.read("/test/")[0].values()] == [other]
    assert not etcd.keep_alive(lease, timeout=30)
    with pytest.raises(Unreachable, match="lease not found"):
        etcd.put("/test/late", b"", lease)
    with pytest.raises(Unreachable, match="lease not found"):
        etcd.revoke(lease, timeout=30)


def test_a_watch_gives_every_change_since_a_read_in_order(etcd):
    etcd.put("/test/before", b"")
    revision = etcd.read("/test/")[1]
    etcd.put("/test/a", b"1", lease := etcd.grant(600))
    watch = etcd.watch("/test/", revision)
    etcd.put("/tests", b"")
    etcd.put("/test/b", b"2")
    etcd.revoke(lease, timeout=30)
    changes = [(key, entry and entry.value) for key, entry in first_changes(watch, 3)]
    assert changes == [("/test/a", b"1"), ("/test/b", b"2"), ("/test/a", None)]


def test_another_thread_can_end_a_watch(etcd):
    watch = etcd.watch("/test/", etcd.read("/test/")[1])
    heard = in_background(lambda: [change for batch in watch for change in batch], "watch")
    watch.cancel()
    assert heard.result(30) == []
