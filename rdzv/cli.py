"""The `rdzv` command."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from rdzv.addresses import ETCD_PORT, HUB_PORT_OFFSET, LOOPBACK
from rdzv.checkpoint.export import export as export_weights
from rdzv.coordinator.serve import TENSORBOARD_PORT, Coordinator, Options
from rdzv.failures import explain_errors
from rdzv.layout import RunFolder

app = typer.Typer(
    help="Elastic PyTorch training on the machines you own.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Directory = Annotated[Path, typer.Option("--dir", help="The folder that holds the runs.")]
OUTPUTS = Path("outputs")


@app.command()
def serve(
    directory: Directory = OUTPUTS,
    port: Annotated[
        int, typer.Option(min=1, max=65535 - HUB_PORT_OFFSET, help="etcd's port. The hub takes this plus 10.")
    ] = ETCD_PORT,
    is_open: Annotated[bool, typer.Option("--open", help="Also serve etcd's v2 API, for RDZV_STOCK=1.")] = False,
    tensorboard: Annotated[bool, typer.Option(help="Run TensorBoard.")] = True,
    tensorboard_host: Annotated[str, typer.Option(help="0.0.0.0 shows it to other machines.")] = LOOPBACK,
    tensorboard_port: Annotated[int, typer.Option(min=1, max=65500, help="The first to try.")] = TENSORBOARD_PORT,
) -> None:
    """Run the coordinator: etcd, the hub and TensorBoard."""
    options = Options(directory.expanduser(), port, is_open, tensorboard, tensorboard_host, tensorboard_port)
    asyncio.run(Coordinator(options).serve())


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
