"""The `rdzv` command."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rdzv.base.addresses import ETCD_PORT, HUB_PORT_OFFSET, LOOPBACK, TENSORBOARD_PORT
from rdzv.base.console import count, say
from rdzv.base.failures import explain_errors
from rdzv.base.paths import RunFolder
from rdzv.client.access import patiently
from rdzv.client.etcd import Etcd
from rdzv.client.pairing.discovery import discover, given_access, note_as_used
from rdzv.membership.status import INTERVAL_SECONDS
from rdzv.tools.control import sharing
from rdzv.tools.control.coordinator import Coordinator
from rdzv.tools.control.status import RunStatus
from rdzv.tools.control.stopping import how_safe
from rdzv.tools.control.tables import runs_view, status_view
from rdzv.tools.doctor.examine import check_health
from rdzv.tools.doctor.report import show
from rdzv.tools.export import export as export_weights
from rdzv.tools.ssh import job

app = typer.Typer(
    help="Elastic PyTorch training on the machines you own.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Directory = Annotated[Path, typer.Option("--dir", help="The folder that holds the runs.")]
EndpointOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="By default the coordinator that was used last, or this machine."),
]
Run = Annotated[str, typer.Argument(help="The run's name.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for a script.")]
Conf = Annotated[str, typer.Option(help="For your own etcd with TLS: cacert=FILE,cert=FILE,key=FILE")]
OUTPUTS = Path("outputs")


@app.command()
def serve(
    directory: Directory = OUTPUTS,
    port: Annotated[
        int, typer.Option(min=1, max=65535 - HUB_PORT_OFFSET, help="etcd's port. The hub takes this plus 10.")
    ] = ETCD_PORT,
    is_open: Annotated[
        bool, typer.Option("--open", help="Let anyone in, without TLS, and serve etcd's v2 API for RDZV_STOCK=1.")
    ] = False,
    reset_pairings: Annotated[
        bool, typer.Option("--reset-pairings", help="Forget every PC, and make a new code.")
    ] = False,
    tensorboard: Annotated[bool, typer.Option(help="Run TensorBoard.")] = True,
    tensorboard_host: Annotated[str, typer.Option(help="0.0.0.0 shows it to other machines.")] = LOOPBACK,
    tensorboard_port: Annotated[int, typer.Option(min=1, max=65500, help="The first to try.")] = TENSORBOARD_PORT,
) -> None:
    """Run the coordinator: etcd, the hub and TensorBoard."""
    from rdzv.server.serve import Options, Server  # the hub's libraries would slow every command's start

    options = Options(
        directory=directory.expanduser(),
        port=port,
        is_open=is_open,
        tensorboard=tensorboard,
        tensorboard_host=tensorboard_host,
        tensorboard_port=tensorboard_port,
        reset_pairings=reset_pairings,
    )
    asyncio.run(Server(options).serve())


@app.command()
def pair(endpoint: EndpointOption = None) -> None:
    """Pair this machine with a coordinator, as its first torchrun would."""
    access = discover(given_access(endpoint), may_ask=True)
    Etcd(access).has_hub()
    note_as_used(access)
    print(f"This machine can use the coordinator at {access.endpoints[0]}.")


@app.command()
def doctor(
    endpoint: EndpointOption = None,
    as_json: Json = False,
    nodes: Annotated[
        int, typer.Option(min=0, help="Wait until so many PCs train or run this, and check their links.")
    ] = 0,
    rdzv_conf: Conf = "",
) -> None:
    """Check this machine, the coordinator, and who reaches whom. Exits with 1 if anything failed."""
    health = check_health(endpoint, nodes=nodes, rdzv_conf=rdzv_conf)
    if as_json:
        print(json.dumps(health.model_dump(), indent=2))
    else:
        show(health)
    raise typer.Exit(0 if health.ok else 1)


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def launch(
    arguments: Annotated[list[str] | None, typer.Argument(help="For the script, unchanged. They come last.")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name, as torchrun's --rdzv_id.")] = None,
    hosts: Annotated[Path, typer.Option(help="A line for each PC.")] = Path("hosts.txt"),
    script: Annotated[str, typer.Option(help="Within the project.")] = "train/main.py",
    nnodes: Annotated[str | None, typer.Option(metavar="MIN:MAX", help="As torchrun's. By default 1:8.")] = None,
    ssh_config: Annotated[Path | None, typer.Option(help="In place of ~/.ssh/config.")] = None,
    directory: Directory = OUTPUTS,
    endpoint: EndpointOption = None,
) -> None:
    """Copy this project to each PC over SSH, install, pair, and start torchrun. Exits with 1 if any did not start."""
    coordinator = Coordinator(endpoint, directory=directory)
    problems = coordinator.launch(
        *arguments or [], name=name, hosts=hosts, script=script, nnodes=nnodes, ssh_config=ssh_config
    )
    failures = sum(map(bool, problems.values()))
    print(f"{len(problems) - failures} of {count(len(problems), 'PC')} started.")
    raise typer.Exit(bool(failures))


@app.command()
def rejoin(project: Annotated[Path, typer.Argument(help="The project's folder on this PC.")] = Path()) -> None:
    """On a PC, such as after a reboot: start the node that was launched there again, unless it ended well."""
    raise typer.Exit(job.rejoin(project))


@app.command()
def status(
    run: Annotated[str | None, typer.Argument(help="Only this run.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    as_json: Json = False,
    endpoint: EndpointOption = None,
    rdzv_conf: Conf = "",
) -> None:
    """Show each run and its nodes."""
    read = partial(Coordinator(endpoint, rdzv_conf=rdzv_conf).status, run)
    for runs in _poll(read) if watch else [read()]:
        if as_json:
            print(json.dumps({"runs": [each.model_dump() for each in runs]}, indent=None if watch else 2), flush=True)
        else:
            with Console() as console:  # which prints it all at once
                if watch:
                    console.clear()
                console.print(status_view(runs))


@app.command()
def runs(endpoint: EndpointOption = None) -> None:
    """List the runs that the coordinator holds."""
    Console().print(runs_view(Coordinator(endpoint).status()))


@app.command()
def logs(
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", help="Go on for as long as the run is live.")] = False,
    node: Annotated[str | None, typer.Option(help="Only this node, by its name.")] = None,
    endpoint: EndpointOption = None,
) -> None:
    """Show every node's messages, as one timeline."""
    for entry in Coordinator(endpoint).logs(run, node, follow):
        print(entry, flush=True)


@app.command()
def stop(
    run: Run,
    node: Annotated[str | None, typer.Option(help="Drain only this node, by its name or address.")] = None,
    endpoint: EndpointOption = None,
    rdzv_conf: Conf = "",
) -> None:
    """Save a run and end its nodes. The command that started it resumes it."""
    coordinator = Coordinator(endpoint, rdzv_conf=rdzv_conf)
    before = {each.name: each.state for each in coordinator.status(run) if each.nodes}
    coordinator.stop(run, node)
    if node:
        print(f"{node} has left {run}.")
        return
    saved = [each for each in coordinator.status() if each.name in before and each.checkpoint]
    print(f"Stopped {run}.", *(how_safe(each, was_training=before[each.name] == "training") for each in saved))


@app.command()
def remove(run: Run, endpoint: EndpointOption = None) -> None:
    """Delete a run's checkpoints, curves and logs from the coordinator."""
    Coordinator(endpoint).remove(run)
    print(f"Removed {run} from the coordinator. Its nodes keep their own checkpoints, in outputs/runs.")


@app.command()
def share(path: Annotated[Path, typer.Argument(help="A file or a folder.")], directory: Directory = OUTPUTS) -> None:
    """Offer data that is only on this machine to the nodes."""
    name = sharing.share(directory.expanduser(), path)
    print(f"Write it in a setting, such as task.path=shared:{name}, or for trees data.path=shared:{name}")


@app.command()
def export(
    run: Run,
    file: Annotated[Path, typer.Argument(help="FILE.safetensors. For your own script, it may be a folder.")],
    directory: Directory = OUTPUTS,
    best: Annotated[bool, typer.Option("--best", help="Those with the best evaluation.")] = False,
    step: Annotated[int | None, typer.Option(help="Those of this step, if its checkpoint is still kept.")] = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Fetch them from this coordinator, and not from --dir.")
    ] = None,
) -> None:
    """Write a run's weights, by default the newest, under the model's own names."""
    from rdzv.tools.control.furthest import furthest_step  # TensorBoard's formats would slow every command's start

    folder = RunFolder(directory.expanduser(), run)
    manifest = export_weights(folder, file.expanduser(), best, step, endpoint)
    if manifest.kept:
        print(f"Wrote {file / manifest.kept}")
        return
    written = manifest.position.step
    of_steps = f" of {manifest.steps}" if written < (manifest.steps or 0) else ""
    print(f"Wrote the weights of {run} at step {written}{of_steps} to {file}")
    is_newest_here = not (best or endpoint) and step is None
    if is_newest_here and (furthest := furthest_step(folder)) > written:
        say(
            f"Warning: the run got further, to step {furthest}, but {directory} has no newer checkpoint. "
            "Its nodes may still be sending one: see `rdzv status`, and export again later."
        )


def _poll(read: Callable[[], list[RunStatus]]) -> Iterator[list[RunStatus]]:
    while True:
        yield patiently(read)
        time.sleep(INTERVAL_SECONDS)


def main() -> None:
    explain_errors()
    # Not `app()`, which would put its own excepthook in the place of ours.
    typer.main.get_command(app)(prog_name="rdzv")
