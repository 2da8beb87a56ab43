"""Writes tests/formats/0.1.0 with the release's own code. Run it again only to add a case.

mkdir RELEASE
git archive 1b3fa6d -- . ":!tests" | tar -x -C RELEASE
PYTHONPATH=RELEASE python tests/release/record.py
"""

import json
import shutil
import signal
import tarfile
import tempfile
from contextlib import chdir, contextmanager, suppress
from unittest import mock

import rdzv
from tests.release import commands, interface
from tests.release.commands import RECORDED


@contextmanager
def in_an_empty_folder():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def store_a_stopped_run(case):
    commit = rdzv.Step.commit

    def commit_and_leave(step):
        if step.number == commands.STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)
        return commit(step)

    with in_an_empty_folder(), mock.patch.object(rdzv.Step, "commit", commit_and_leave):
        with suppress(SystemExit):
            commands.run(commands.STORED_RUNS[case])
        checkpoint = commands.last_weights(commands.only_run()).parent
        shutil.copytree(checkpoint, RECORDED / case / checkpoint.relative_to("outputs"))


def finish_the_stored_run(case):
    """Gives its curves."""
    with in_an_empty_folder():
        shutil.copytree(RECORDED / case / "runs", "outputs/runs")
        commands.run(commands.STORED_RUNS[case])
        if commands.STORED_RUNS[case].startswith("main"):
            shutil.copyfile(commands.last_weights(commands.only_run()), RECORDED / case / "final.safetensors")
        return commands.curves(commands.only_run())


def for_each(function, arguments):
    results = {}
    for argument in arguments:
        with in_an_empty_folder():
            results[argument] = function(argument)
    return results


def archive_the_template():
    with tarfile.open(RECORDED / "template.tar.xz", "w:xz") as archive:
        for folder in ("train", "conf", "examples"):
            archive.add(interface.PROJECT / folder, folder, filter=_without_local_traces)


def _without_local_traces(member):
    if "__pycache__" in member.name:
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    if RECORDED.is_relative_to(interface.PROJECT):
        raise SystemExit(__doc__)
    shutil.rmtree(RECORDED, ignore_errors=True)
    for case in commands.STORED_RUNS:
        store_a_stopped_run(case)
    facts = {
        "curves": {case: finish_the_stored_run(case) for case in commands.STORED_RUNS},
        "names": for_each(commands.name_of, commands.NAMED_RUNS),
        "draws": for_each(commands.draws_in, commands.DRAWING_MODES),
        "signatures": interface.signatures(),
        "hooks": interface.task_hooks(),
        "config": interface.config_defaults(),
        "flags": interface.command_flags(),
        "entry_points": interface.entry_points(),
        "variables": sorted(interface.variables_in("docs/*.md") & interface.variables_in("rdzv/**/*.py")),
    }
    for name, fact in facts.items():
        (RECORDED / f"{name}.json").write_text(_one_entry_a_line(fact))
    archive_the_template()


def _one_entry_a_line(fact):
    if isinstance(fact, list):
        return json.dumps(fact, indent=1) + "\n"
    return "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in fact.items()) + "\n}\n"


if __name__ == "__main__":
    main()
