"""The `rdzv` command."""

import asyncio
import json
from pathlib import Path
from typing import Annotated

import typer

from rdzv.addresses import ETCD_PORT, HUB_PORT_OFFSET, LOOPBACK
from rdzv.checkpoint.export import export as export_weights
from rdzv.coordinator.serve import TENSORBOARD_PORT, Coordinator, Options
from rdzv.doctor.examine import check_health
from rdzv.doctor.report import show
from rdzv.etcd import Etcd
from rdzv.failures import explain_errors
from rdzv.layout import RunFolder
from rdzv.pairing.discovery import discover, given_access, note_as_used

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
    options = Options(
        directory.expanduser(), port, is_open, tensorboard, tensorboard_host, tensorboard_port, reset_pairings
    )
    asyncio.run(Coordinator(options).serve())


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
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    nodes: Annotated[
        int, typer.Option(min=0, help="Wait until so many PCs train or run this, and check their links.")
    ] = 0,
    rdzv_conf: Annotated[str, typer.Option(help="For your own etcd with TLS: cacert=FILE,cert=FILE,key=FILE")] = "",
) -> None:
    """Check this machine, the coordinator, and who reaches whom. Exits with 1 if anything failed."""
    health = check_health(endpoint, nodes=nodes, rdzv_conf=rdzv_conf)
    if as_json:
        print(json.dumps(health.model_dump(), indent=2))
    else:
        show(health)
    raise typer.Exit(0 if health.ok else 1)


@app.command()
def export(
    run: Annotated[str, typer.Argument(help="The run's name.")],
    file: Annotated[Path, typer.Argument(help="FILE.safetensors")],
    directory: Directory = OUTPUTS,
) -> None:
    """Write a run's newest weights, under the model's own names."""
    manifest = export_weights(RunFolder(directory.expanduser(), run), file.expanduser())
    print(f"Wrote the weights of {run} at step {manifest.position.step} to {file}")


def main() -> None:
    explain_errors()
    # Not `app()`, which would put its own excepthook in the place of ours.
    typer.main.get_command(app)(prog_name="rdzv")
