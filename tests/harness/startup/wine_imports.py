"""Under Wine each call on a file is a round trip to its server, and those are half of an import's time."""

import os
import sys
from functools import cache
from importlib import _bootstrap_external as importing

INSTALLED = (sys.prefix + os.sep, sys.base_prefix + os.sep)  # no test changes these


@cache
def listing(folder):
    """On Windows it holds each file's size and times."""
    with os.scandir(folder) as entries:
        return {entry.name: entry for entry in entries}


def stat(path):
    folder, _, name = path.rpartition(os.sep)
    if not (name and path.startswith(INSTALLED)):
        return os.stat(path)
    if entry := listing(folder).get(name):
        return entry.stat()
    raise FileNotFoundError(path)


def read(loader, path):
    """`open` also asks for the file's kind, size and position."""
    descriptor, content = os.open(path, os.O_RDONLY | os.O_BINARY), b""
    try:
        while len(piece := os.read(descriptor, 1 << 18)) == 1 << 18:
            content += piece
        return content + piece
    finally:
        os.close(descriptor)


def install():
    importing._path_stat = stat
    importing.FileLoader.get_data = read
