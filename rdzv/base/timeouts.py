"""How long rdzv waits before it gives up, retries or decides. Code reads `timeouts` when it needs a value, and never
copies one at import, so a test can shorten any of them.

The length of a lease is the user's: `--rdzv_conf lease_seconds`. How often a loop polls is a constant beside that loop.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Timeouts:
    """In seconds."""

    # etcd and the hub
    connect: float = 3  # also for a whole call to etcd
    retry: float = 0.5  # between two tries to reach the coordinator, or to deliver a checkpoint
    etcd_watch_idle: float = 60
    etcd_revoke: float = 1  # a process that exits must not wait long
    hub_short_reply: float = 15
    hub_chunk: float = 20
    hub_reply: float = 120  # the hub may be hashing gigabytes
    hub_listing: float = 3600  # it hashes a shared folder the first time
    metrics_interval: float = 1
    metrics_before_checkpoint: float = 2
    metrics_flush: float = 2
    crash_report: float = 10  # a node that has crashed tries so long to say why

    # Forming a group
    last_call: float = 5  # the first worker waits so long for those that are still starting
    save_while_waiting: float = 1  # a worker that has waited so long for a group saves
    gloo_connect: float = 20
    gloo_retry: float = 20  # until Gloo is tried again in place of the relay; it grows with each failure
    nccl_connect: int = 60
    nccl_linger: float = 5  # what a worker sent last may not have arrived yet
    operation: float = 1800  # lost peers are found sooner; this bounds how long an abandoned operation holds memory
    backoff: float = 10  # a newcomer that Gloo could not connect waits so long
    obstacle_warning: float = 15  # by then, a script that opens a Replica has mostly done so

    # Standby
    timing_others: float = 10  # a run that is yet to start waits so long for nodes that are still being timed
    standby_doubt: float = 2  # another choice of nodes must look better for so long
    standby_settling: float = 15  # after a node has left for standby, until the others' timings show that
    standby_memory: float = 600  # a node that did not pay is not tried again so soon; it doubles each time
    standby_checkpoint_interval: float = 5
    dry_run_interval: float = 15
    link_timing_interval: float = 60

    # Lost peers
    probe_after: float = 0.1  # a shorter wait for a peer starts no probe
    probe_interval: float = 0.2
    probes: tuple[float, ...] = (1, 1, 2, 3, 4)  # they grow, as a crowded link answers late
    confirm_death: float = 0.1
    probe_visit: float = 2
    keep_alive: int = 5  # of the idle connection to each peer
    relay_silence: float = 5  # of the coordinator; then the workers of a relayed group save, and wait for it
    hub_check_interval: float = 1

    # Hangs. A deadline is ten times the longest that the same work has taken, and at least these.
    hang: float = 10
    hang_in_library: float = 30
    hang_first_time: float = 600  # a first time may compile, start loaders or fill caches
    hang_first_time_with_peer: float = 120  # when a peer has done the same work, and can judge
    hang_first_time_in_library: float = 1800  # a first round of trees bins the data, and runs the trees so far

    # Leaving and stopping
    stuck_worker: float = 3  # for an ordinary script to end once it has lost a peer
    leaver_wait: float = 10  # for its peers to end the step
    leaver_upload: float = 20  # torchrun kills a worker 30 s after a signal
    leaver_lease: int = 10  # a worker that is killed as it leaves holds up a spare for so long
    stopped_lease: int = 60  # `rdzv stop` can read a worker's last status for so long
    stop_order: int = 3600
    stop_confirmation: float = 30
    stop_silence: float = 10  # a node's status may lapse for a moment while its upload fills the link

    # Disks and downloads
    read_retries: tuple[float, ...] = (0, 0.2, 1)  # a virus scanner may hold a file, or a drive be waking up
    abandoned_scratch: float = 3600
    checkpoint_lock: float = 60  # for another process that shares the folder to finish its commit
    rename_retries: tuple[float, ...] = (0.05, 0.2, 0.5, 1, 2)  # on Windows, a virus scanner holds a new file
    cache_lock_notice: float = 5  # then a process says that it is waiting for another to fill the cache
    download: float = 30
    apt: float = 600

    # The coordinator
    etcd_version: float = 30
    etcd_start: float = 30
    etcd_history: int = 20  # older revisions are compacted
    child_stop: float = 3
    child_quick_death: float = 10
    upload_claim: float = 10  # after so long without a chunk, another node may take over
    relay_arrival: float = 60
    relay_linger: float = 10  # one worker may close while the last result is still on its way to another

    launch_start: float = 90  # for a node to train or wait; then `rdzv launch` says that it is still starting
    launch_lock: float = 5  # a node that has just been stopped takes a moment to exit

    # `rdzv doctor`
    doctor_check: int = 4
    doctor_connect: float = 10  # resolving a name has no timeout of its own
    doctor_resolve: float = 2
    doctor_torch: float = 90  # a first import on Windows waits for the virus scanner
    doctor_gathering: float = 3  # for doctors that were started together
    doctor_longest_gathering: float = 600
    survey_lease: int = 5
    survey_probe: float = 2.5
    survey_findings: int = 60


timeouts = Timeouts()
