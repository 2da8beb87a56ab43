"""A real OpenSSH server on a PC of the LAN, with a user list of its own, and a project to launch on it."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from tests.harness import tools
from tests.harness.lab import ROOT, STARTUP
from tests.harness.processes import MARK

ODD = ["two words", "$HOME ${local_rank} $$ %PATH% `id`", "a\"b'c\\", "--r", "--", "Zoë 日本\n;", ""]

# In the place of the installer, which takes many seconds even with nothing to fetch.
_INSTALLER = f"""
import os
os.makedirs(".venv/bin", exist_ok=True)
open(".venv/bin/python", "w").write('#!/bin/sh\\nexec {sys.executable} "$@"')
os.chmod(".venv/bin/python", 0o755)
open("installs", "a").write("x")
"""


def copy_project(target, real_installer=False):
    for name in ("rdzv", "train", "conf"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, target)
    (target / "scripts").mkdir()
    (target / "scripts/install.py").write_text(
        (ROOT / "scripts/install.py").read_text() if real_installer else _INSTALLER
    )


def lend_packages(folder):
    """Variables with which a new .venv sees all that this one has, apart from rdzv, and pip uses no index."""
    folder.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "rdzv" not in path.name:
            (folder / path.name).symlink_to(path)
    return {
        "PYTHONPATH": f"{STARTUP}:{folder}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": 1,
        "PIP_NO_BUILD_ISOLATION": 0,  # pip reads this backwards
    }


class Ssh:
    def __init__(self, lab):
        self.lab = lab
        self.programs = tools.from_conda_forge(tools.CACHE / "openssh", "openssh") / "bin"
        self.key, self.config = lab.folder / "key", lab.folder / "ssh_config"
        tools.run(self.programs / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key)
        (known := lab.folder / "known_hosts").write_text(f"* {self.key.with_suffix('.pub').read_text()}")
        self.config.write_text(f"IdentityFile {self.key}\nIdentityAgent none\nUserKnownHostsFile {known}\nUser root\n")
        self.environment = {"PATH": f"{self.programs}:{os.environ['PATH']}"}

    def serve_on(self, pc, env=None):
        home = pc.folder_from_inside
        (pc.folder / "passwd").write_text(f"root:*:0:0::{home}:/bin/sh\nsshd:*:999:999::/:/bin/false\n")
        variables = {
            MARK: self.lab.folder / "over-ssh",
            "RDZV_HOME": home / "home",
            "OMP_NUM_THREADS": 1,
            "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}",
            "PATH": f"{os.path.dirname(os.path.realpath(sys.executable))}:/usr/bin:/bin",
            **(env or {}),
        }
        settings = [f"HostKey {self.key}", f"AuthorizedKeysFile {self.key}.pub", "StrictModes no", "PidFile none"]
        settings.append("SetEnv " + " ".join(f"{name}={value}" for name, value in variables.items()))
        (pc.folder / "sshd_config").write_text("\n".join(settings))
        own_system = "mount --bind passwd /etc/passwd && mount -t tmpfs -o mode=755 none /var && mkdir /var/empty"
        pc.start("sh", "-c", f'{own_system} && exec "$0" -D -e -f sshd_config', self.programs / "sshd").expect(
            "listening"
        )
