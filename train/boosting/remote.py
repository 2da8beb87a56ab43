"""A worker's side of its grower."""

import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import rdzv
from train.boosting.grower import GrowRequest, Scores


class Stalled(Exception):
    """The library has given up on a round, or hangs in it. Most often, a worker was lost."""


class Grower:
    def __init__(self, team: rdzv.Team, order: GrowRequest) -> None:
        self._team = team
        self._order = order
        self._has_grown = False  # the first round also bins the data, and runs the trees so far
        self._has_hung = False

    def __enter__(self) -> Self:
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
        self._said = tempfile.TemporaryFile()
        self._process = subprocess.Popen(
            [sys.executable, "-X", "utf8", "-m", "train.boosting.grower"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._said,
            env=os.environ | {"PYTHONPATH": path},
        )
        self._next_order: Any = _UNSTARTED
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._said.close()

    def next_scores(self) -> Scores:
        """Those after one more round."""
        if self._next_order is _UNSTARTED:
            try:
                contact = self._ask(self._order.model_dump(mode="json"))
            except Stalled as refusal:
                raise rdzv.RdzvError(f"{self._order.library} cannot start: {refusal}") from refusal
            self._next_order = self._team.gather(contact) if self._order.size > 1 else None
        order, self._next_order = self._next_order, "round"
        scores: Scores = self._ask(order)
        if order == "round" or not self._order.scores_first:
            self._has_grown = True
        return scores

    def booster(self) -> bytes:
        return base64.b64decode(self._ask("booster"))

    def _ask(self, order: Any) -> Any:
        orders, answers = self._process.stdin, self._process.stdout
        assert orders and answers

        def ask() -> bytes:
            with suppress(OSError):  # it has ended, and its last words say why
                orders.write(json.dumps(order).encode() + b"\n")
                orders.flush()
            return answers.readline()

        started = time.monotonic()
        line = self._team.wait_for(ask, on_hang=self._end_as_hung, first_time=not self._has_grown)
        if not line and self._has_hung:
            raise Stalled(f"it has been at one round for {time.monotonic() - started:.0f} s, far longer than usual")
        if not line:
            self._said.seek(0)
            said = self._said.read()[-500:].decode(errors="replace").strip()
            raise Stalled(f"it ended with the code {self._process.wait()}. {said or 'Is this machine out of memory?'}")
        if isinstance(answer := json.loads(line), str):
            raise Stalled(answer)
        return answer[0]

    def _end_as_hung(self) -> None:
        self._has_hung = True
        self._process.kill()


_UNSTARTED = object()
