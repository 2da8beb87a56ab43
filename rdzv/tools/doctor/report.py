"""The doctor's findings on a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rdzv.base.console import count, plain
from rdzv.tools.doctor.results import Health, Link

_MARKS = {"ok": ("ok", "green"), "warning": ("note", "yellow"), "failed": ("FAIL", "bold red")}


def show(health: Health) -> None:
    """Everything goes through `Text`, so that no name is taken for markup."""
    console = Console(highlight=False)
    width = max(len(check.name) for check in health.checks)
    for check in health.checks:
        mark, style = _MARKS[check.state]
        text = plain(f"{check.detail}\n{check.fix}".strip()).replace("\n", "\n" + " " * (width + 8))
        # Not wrapped, so that a command can be copied.
        console.print(Text.assemble((f"{mark:4}", style), f"  {check.name:{width}}  {text}"), soft_wrap=True)
    if health.links:
        console.print(
            "\nEach row connects to each column: the round trip, and how fast it receives.",
            _matrix(health.links),
            sep="\n",
        )
    failures = sum(check.state == "failed" for check in health.checks)
    console.print(f"\n{count(failures, 'check')} failed." if failures else "\nAll is well.")


def _matrix(links: list[Link]) -> Table:
    rows = list(dict.fromkeys(link.source for link in links))
    columns = list(dict.fromkeys([*rows, *(link.target for link in links)]))
    cells = {(link.source, link.target): _cell(link) for link in links}
    table = Table(box=None)
    for name in ["", *columns]:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(Text(row), *(cells.get((row, column), Text("-")) for column in columns))
    return table


def _cell(link: Link) -> Text:
    if not link.reached:
        return Text("NO", "bold red")
    speed = f", {link.mbit_per_second:,.0f} Mbit/s" if link.mbit_per_second else ""
    return Text(f"{link.latency_ms:.1f} ms{speed}")
