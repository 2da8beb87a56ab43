"""What the doctor finds."""

from typing import Literal

from pydantic import BaseModel, computed_field

from rdzv.base.errors import RdzvError


class Check(BaseModel, frozen=True):
    name: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


class Link(BaseModel, frozen=True):
    """`source` connected to `target`, and received from it at this speed."""

    source: str
    target: str
    reached: bool
    latency_ms: float | None = None
    mbit_per_second: float | None = None


class Health(BaseModel, frozen=True):
    checks: list[Check]
    links: list[Link] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(check.state != "failed" for check in self.checks)


def passed(name: str, detail: str) -> Check:
    return Check(name=name, state="ok", detail=detail)


def warning(name: str, detail: str, fix: str = "") -> Check:
    return Check(name=name, state="warning", detail=detail, fix=fix)


def failed(name: str, detail: str, fix: str = "") -> Check:
    return Check(name=name, state="failed", detail=detail, fix=fix)


def failed_with(name: str, error: RdzvError) -> Check:
    """An error's first line is its cause, and the rest is its fix."""
    detail, _, fix = str(error).partition("\n")
    return failed(name, detail, fix)
