"""Why a run's last node ended, as the coordinator keeps it."""

from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator

from rdzv.base.console import plain, plain_name
from rdzv.base.files import replacing
from rdzv.base.paths import RunFolder

LONGEST_CAUSE = 2000


class Crash(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    node: Annotated[str, AfterValidator(plain_name)]
    cause: Annotated[str, BeforeValidator(lambda text: plain(str(text))[:LONGEST_CAUSE])]
    steps: int = 0  # the length that the node was training to; 0 if it had not joined

    def write(self, folder: RunFolder) -> None:
        with replacing(folder.crash) as scratch:
            scratch.write_text(self.model_dump_json(), encoding="utf-8")

    @staticmethod
    def read(folder: RunFolder) -> "Crash | None":
        with suppress(OSError, ValueError):
            return Crash.model_validate_json(folder.crash.read_bytes())
        return None
