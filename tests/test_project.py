"""What a newcomer meets: the demo, the docs' example, the wheel and the container files."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from torch.distributed.run import get_args_parser

from rdzv.installation import BUILDS
from scripts.install import ONLY_FOR_TRAINING
from tests.harness.lab import BIN, MAIN, ROOT
from tests.harness.processes import until
from tests.workload.checker import curves, newest
from tests.workload.job import Job
from train.tasks.fashion import Images

pytest_plugins = ["tests.harness.serving"]

DOCKER = ROOT / "docker"
COMPOSE = yaml.safe_load((DOCKER / "compose.yaml").read_text())


def instruction(image, name):
    text = (DOCKER / f"{image}.Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (.*)", text, re.MULTILINE)[-1]


@pytest.mark.slow
def test_the_demo_learns_and_leaves_nothing_running(lab):
    """With torch loaded as a user loads it, since our handler is registered in the middle of that."""
    pc = lab.machine("pc")
    output = pc.python(ROOT / "scripts/demo.py", "trainer.steps=250", env={"RDZV_TEST_WHOLE_TORCH": 1}).wait()
    assert float(re.search(r"^Result: val/accuracy (\S+)", output, re.MULTILINE)[1]) >= 0.8
    assert "2 workers on 2 nodes" in output
    assert (pc.folder / re.search(r"tensorboard --logdir (\S+)", output)[1]).is_dir()
    assert not lab.survivors()


@pytest.mark.slow
def test_the_example_in_the_docs_trains(train_here):
    page = (ROOT / "docs/tasks.md").read_text(encoding="utf-8")
    for content, name in re.findall(r"```(?:python|yaml)\n(# (\S+)\n.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    train_here(*shlex.split(re.search(r"^python train/main.py (.*)", page, re.MULTILINE)[1]))
    (run,) = Path("outputs/runs").iterdir()
    assert curves(run)["val/accuracy"][-1][1] > 0.9


@pytest.mark.slow
def test_the_wheel_does_the_same_job_outside_the_checkout(lab, serve_here):
    venv = lab.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", lab.folder, ROOT], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    subprocess.run([*pip, "install", "--no-deps", "--target", packages, *lab.folder.glob("*.whl")], check=True)
    # This lends torch and the rest, but not the link to the checkout, which is a .pth file there.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    serve_here()
    python, pc = venv / "bin/python", lab.machine("pc")
    assert str(packages) in pc.start(python, "-c", "import train; print(train.__file__)").wait()
    torchrun = [python, "-m", "torch.distributed.run", "--rdzv_backend=etcd", f"--rdzv_endpoint={lab.endpoint}"]
    installed = pc.start(*torchrun, "--nnodes=2", "-m", "train.main", "trainer.steps=5")
    checked_out = lab.machine("other").torchrun(ROOT / "train/main.py", "trainer.steps=5", nnodes=2)
    installed.wait()
    checked_out.wait()
    assert newest(lab.mac.run_folder("fashion-*"))[0].position.step == 5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="hadolint is installed on Linux only")
def test_the_container_files_pass_real_tools():
    subprocess.run([BIN / "hadolint", *DOCKER.glob("*.Dockerfile")], check=True)
    schema = ["--builtin-schema", "vendor.compose-spec"]
    subprocess.run([BIN / "check-jsonschema", *schema, DOCKER / "compose.yaml"], check=True)
    if compose := shutil.which("docker-compose"):
        subprocess.run([compose, "-f", DOCKER / "compose.yaml", "config", "--quiet"], check=True)
    for image in ("coordinator", "node"):
        assert instruction(image, "USER") == "1000:1000"
        assert COMPOSE["services"][image]["volumes"]
    subprocess.run([BIN / "kubernetes-validate", "--strict", DOCKER / "kubernetes.yaml"], check=True)
    assert not {"ports", "container_name"} & COMPOSE["services"]["node"].keys(), "these would stop --scale"


def test_a_node_container_takes_only_the_gpus_and_the_torch_that_it_is_given(monkeypatch):
    assert "NVIDIA_VISIBLE_DEVICES" not in instruction("node", "ENV")
    name, default = instruction("node", "ARG").split("=")
    assert f'scripts/install.py --no-dev --torch "${name}"' in instruction("node", "RUN")
    assert default in [build.name for build in BUILDS]
    assert COMPOSE["services"]["node"]["build"]["args"] == {name: f"${{{name}:-{default}}}"}
    assert "!scripts" in (ROOT / ".dockerignore").read_text().split()
    variables = yaml.safe_load((DOCKER / "compose.gpu.yaml").read_text())["services"]["node"]["environment"]
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert get_args_parser().parse_args(COMPOSE["services"]["node"]["command"]).nproc_per_node == "gpu"


def test_no_test_module_imports_what_windows_lacks():
    """One such import stops the whole of pytest there, whichever tests were asked for."""
    unix_only = r"^(import|from) (fcntl|grp|pty|pwd|resource|termios|tty)\b"
    paths = (ROOT / "tests").rglob("*.py")
    assert [path.name for path in paths if re.search(unix_only, path.read_text(encoding="utf-8"), re.M)] == []


def test_the_commands_of_a_coordinator_load_nothing_that_its_install_leaves_out():
    absent = [{"hydra-core": "hydra", "nvidia-ml-py": "pynvml"}.get(name, name) for name in ONLY_FOR_TRAINING]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import rdzv.cli, rdzv.server.serve"
    options = {"cwd": ROOT, "env": os.environ | {"RDZV_TEST_WHOLE_TORCH": "1"}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", f"{code}; rdzv.Coordinator; rdzv.pick_device"], **options)
    assert re.search(r"rdzv.pick_device needs torch.*install\.py", done.stderr), done.stderr


@pytest.mark.slow
def test_a_worker_of_the_tests_trains_with_half_of_torch(lab):
    """Loading the other half in every worker slows the whole suite. See harness/startup/lean_torch.py."""
    output = lab.machine("pc").python("-X", "importtime", MAIN, *Job().but(steps=2).overrides()).wait()
    imported = re.findall(r"^import time:.* (\S+)$", output, re.MULTILINE)
    assert "torch.optim" in imported and "sympy" not in imported


@pytest.mark.slow
def test_the_containers_commands_work_outside_a_container(lan):
    """With the arguments and the pairing of the Kubernetes manifest, whose node runs what compose's does."""
    documents = [
        each for each in yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text()) if "template" in each["spec"]
    ]
    arguments = {
        pod["name"]: pod["args"] for each in documents for pod in each["spec"]["template"]["spec"]["containers"]
    }
    assert [word.replace("rdzv-", "") for word in arguments["node"]] == COMPOSE["services"]["node"]["command"]
    (lan.mac.folder / "token").write_text(code := "0123-4567-89ab-cdef")

    def command(image):
        words = json.loads(instruction(image, "ENTRYPOINT")) + arguments[image]
        return [word.replace("rdzv-coordinator:", f"{lan.mac.address}:") for word in words]

    def is_healthy(machine, image):
        check = machine.start(*json.loads(instruction(image, "HEALTHCHECK").partition("CMD")[2]))
        check.wait("any")
        return check.popen.returncode == 0

    Images("train", flip=False), Images("t10k", flip=False)  # into the cache, as the LAN has no internet
    pc = lan.machine("pc")
    assert not is_healthy(lan.mac, "coordinator")
    assert not is_healthy(pc, "node")
    lan.mac.start(*command("coordinator"))
    until(lambda: is_healthy(lan.mac, "coordinator"), "a healthy coordinator")
    shutil.copytree(lan.home, pc.folder / "home", symlinks=True, ignore=shutil.ignore_patterns("pairings"))
    node = pc.start(*command("node"), "trainer.steps=20", env={"RDZV_HOME": "home", "RDZV_TOKEN": code})
    until(lambda: is_healthy(pc, "node"), "a healthy node")
    assert "has finished" in node.wait()
