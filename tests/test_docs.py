"""The manual's commands and links, and the workflow."""

import json
import os
import re
import shlex
import sys

import pytest

from tests.harness import tools
from tests.harness.lab import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = [
    "torchrun",
    "python",
    "py",
    "rdzv",
    "etcd",
    "docker",
    "git",
    "winget",
    "powercfg",
    "wsl",
    "make",
    "ssh",
    "kubectl",
]


def blocks(language):
    for page in PAGES:
        for kind, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
            yield from [text] if kind == language else []


def test_links_lead_somewhere():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], anchor


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_make_targets_that_a_page_names_exist(page):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.M)
    text = page.read_text(encoding="utf-8")
    named = re.findall(r"`make ([a-z-]+)", text) + re.findall(r"^make ([a-z-]+) *(?:$|#|[A-Z]+=)", text, re.M)
    assert set(named) <= set(targets)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are scripts with a #! line")
def test_powershell_hands_each_command_its_arguments_as_they_are_written(tmp_path):
    texts = [*blocks(""), *blocks("powershell"), *(path.read_text() for path in ROOT.glob("examples/*.py"))]
    lines = [line for text in texts for line in text.splitlines() if line.partition(" ")[0] in PROGRAMS]
    assert len(lines) > 15
    for line in lines:
        assert not re.search(r"&&|\|\||\\$", line), f"Windows' own PowerShell 5 cannot run: {line}"
    for name in PROGRAMS:
        (tmp_path / name).write_text(f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
        (tmp_path / name).chmod(0o755)

    def powershell(script):
        (tmp_path / "script.ps1").write_text(f"$ErrorActionPreference = 'Stop'\n{script}")
        quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1", **quiet}
        command = [tools.program("pwsh", "powershell"), "-NoProfile", "-File", tmp_path / "script.ps1"]
        return tools.run(*command, env=os.environ | variables, cwd=tmp_path)

    received = [json.loads(line) for line in powershell("\n".join(lines)).splitlines()]
    assert received == [shlex.split(line.replace("\\", "\\\\"), comments=True)[1:] for line in lines]
    # Windows' own cmdlets are not here, so those blocks are only parsed.
    assert powershell("".join(f"$null = {{\n{text}}}\n" for text in blocks("powershell")) + "'parsed'") == "parsed\n"


@pytest.mark.slow
def test_the_workflow_passes_actionlint():
    (workflow,) = ROOT.glob(".github/workflows/*.yml")
    assert tools.run(tools.program("actionlint", "actionlint"), workflow, cwd=ROOT) == ""
