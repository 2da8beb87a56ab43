"""The `rdzv` command in the test's own process."""

from typer.testing import CliRunner

from rdzv.cli import app


def typed(*arguments):
    """What the command prints. A user's mistake raises `RdzvError`."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
