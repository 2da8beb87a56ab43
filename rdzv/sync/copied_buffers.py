"""Buffers, such as BatchNorm's, under a mode that lets each worker's own run on between two full merges."""

from rdzv.formats.tensor_bytes import checksums
from rdzv.group.base import Group
from rdzv.group.transfer import send_to_each
from rdzv.sync.buffers import BufferBackup


def copy_buffers(group: Group, buffers: BufferBackup, source: int, is_wanted_here: bool) -> None:
    """Make this worker's buffers those of the source. Only those that differ travel."""
    live = buffers.live()
    own = checksums(live)
    theirs = group.broadcast_value(own if group.rank == source else None, source)
    received = {}
    if theirs:
        lacking = sum(
            1 << index for index, name in enumerate(theirs) if is_wanted_here and own.get(name) != theirs[name]
        )
        masks = [int(mask, 16) for mask in group.gather(f"{lacking:x}")]
        wanted = [{name for index, name in enumerate(theirs) if mask >> index & 1} for mask in masks]
        received = send_to_each(group, source, live, wanted)
    if is_wanted_here:
        buffers.assign(received)
        buffers.drop(own.keys() - theirs.keys())
