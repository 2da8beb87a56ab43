"""A worker's side of its grower."""

import base64
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import rdzv
from train.boosting.grower import Order, Scores

SLACK = 10  # times the longest that an answer has taken
SHORTEST_DEADLINE_SECONDS = 30.0
FIRST_DEADLINE_SECONDS = 1800.0  # the first round also bins the data, and runs the trees so far


class Stalled(Exception):
    """The library has given up on a round, or hangs in it. Most often, a worker was lost."""


class Grower:
    def __init__(self, team: rdzv.Team, order: Order) -> None:
        self._team = team
        self._order = order
        self._longest_seconds = 0.0
        self._deadline = FIRST_DEADLINE_SECONDS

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
            self._deadline = max(SHORTEST_DEADLINE_SECONDS, SLACK * self._longest_seconds)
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

        started, alarm = time.monotonic(), threading.Timer(self._deadline, self._process.kill)
        alarm.start()
        try:
            line = self._team.wait_for(ask)
        finally:
            alarm.cancel()
        self._longest_seconds = max(self._longest_seconds, seconds := time.monotonic() - started)
        if not line and seconds > 0.99 * self._deadline:  # by another clock than the alarm's
            raise Stalled(f"it has been at one round for {seconds:.0f} s, far longer than usual")
        if not line:
            self._said.seek(0)
            said = self._said.read()[-500:].decode(errors="replace").strip()
            raise Stalled(f"it ended with the code {self._process.wait()}. {said or 'Is this machine out of memory?'}")
        if isinstance(answer := json.loads(line), str):
            raise Stalled(answer)
        return answer[0]


_UNSTARTED = object()
