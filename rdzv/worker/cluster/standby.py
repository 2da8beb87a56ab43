"""One worker's part in standby. It says in its record whether its node should train, and `decisions.seat` obeys.

All nodes read the same records, and `selection.choose` is a pure function of them. So each decides only for itself.
"""

import threading
import time
from collections.abc import Collection
from contextlib import suppress
from math import inf, isclose
from typing import NamedTuple

from rdzv.base.console import say, warn
from rdzv.base.errors import RdzvError
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.membership import decisions
from rdzv.membership.decisions import Seating
from rdzv.membership.records import View
from rdzv.membership.session import Session
from rdzv.sync.speed import selection
from rdzv.sync.speed.excess import Excess
from rdzv.sync.speed.forecast import Forecast, Node, timed_nodes
from rdzv.sync.speed.standby_reason import explain
from rdzv.sync.traffic import Traffic
from rdzv.worker.cluster.meter import OLDEST_RECORD_SECONDS, Meter
from rdzv.worker.workload import Workload

REVIEW_EVERY_SECONDS = 0.25


class _Gist(NamedTuple):
    chosen: list[str]
    traffic: Traffic
    pieces: int
    seconds: float  # of a step with this node too


class Standby:
    def __init__(self, session: Session, hub: Hub, workload: Workload, lease_seconds: int) -> None:
        self._session = session
        self._workload = workload
        self._lease_seconds = lease_seconds
        self._meter = Meter(session, hub, workload)
        self._excess = Excess()
        self._reviewing = threading.RLock()
        self._aligned_in: str | None = None  # the last generation whose members were all seen to hold the state
        self._choice: tuple[View, Forecast, list[Node]] | None = None
        self._since: dict[str, float] = {}  # for each condition that has to last
        self._explained: _Gist | None = None
        self._announced: dict[str, str] = {}
        self._has_seen_training = False
        self.has_stood_by = False  # since it last trained
        self._look_for_checkpoint_at = -inf
        start_thread(self._keep_reviewing, "rdzv-standby")

    @property
    def is_spare(self) -> bool:
        """Whether this worker has stood aside for others."""
        view, me = self._session.view, self._session.member
        return bool(me.standby and view.members) and decisions.seat(view).is_on_standby(me)

    @property
    def has_spares(self) -> bool:
        seating = self._seating_with_a_choice()
        return bool(seating and any(map(seating.is_on_standby, seating.candidates)))

    @property
    def wants_dry_run(self) -> bool:
        if not (self._meter.dry_run_is_due and (seating := self._seating_with_a_choice())):
            return False
        is_untimed = not self._workload.timing.batch_seconds
        return self._session.member.id not in seating.sitting and (is_untimed or self.is_spare)

    @property
    def wants_checkpoint(self) -> bool:
        """Only behind a lone node: its link carries no gradients, and no peer of it would outlive it."""
        if time.monotonic() < self._look_for_checkpoint_at or self._session.troubled_seconds or not self.is_spare:
            return False
        return decisions.seat(self._session.view).nodes == 1

    @property
    def will_be_healed(self) -> bool:
        view = self._session.view
        return bool(view.members and decisions.seat(view).sitting) and not self.is_spare

    def ran_dry(self, batch_seconds: float, pieces: int, seconds: float) -> None:
        self._workload.ran_dry(batch_seconds, pieces)
        self._meter.ran_dry(seconds)

    def looked_for_checkpoint(self) -> None:
        self._look_for_checkpoint_at = time.monotonic() + timeouts.standby_checkpoint_interval

    def is_settled(self) -> bool:
        """Whether a spare may form a generation: all nodes have said if they train, and etcd's word is complete."""
        is_settled = self._review()
        return is_settled and (not self._has_seen_training or self._session.steady_seconds > self._lease_seconds)

    def leaves_at_once(self, nodes: Collection[str]) -> bool:
        """Call this once a new group is aligned. A node that only had the state to hand over takes no step in it."""
        assert self._session.generation
        with self._reviewing:
            if self.has_stood_by and self._has_seen_training:
                say(f"No longer on standby: this node trains from step {self._workload.step + 1}.")
            self._session.update(standby="", decided_in=None)
            self._aligned_in, self._explained, self.has_stood_by = self._session.generation.id, None, False
            self._since.clear()
            self._meter.joined(nodes)
            self._review(is_patient=False)
        return bool(self._session.member.standby) and self._session.member.decided_in == self._aligned_in

    def _keep_reviewing(self) -> None:
        while not self._session.closed.wait(REVIEW_EVERY_SECONDS):
            self._review()

    def _seating_with_a_choice(self) -> Seating | None:
        view, me = self._session.view, self._session.member
        seating = decisions.seat(view) if me.speed and me.id in view.members else None
        return (
            seating if seating and seating.has_choice and any(each.id == me.id for each in seating.candidates) else None
        )

    def _review(self, is_patient: bool = True) -> bool:
        """True once all nodes have decided."""
        with self._reviewing:
            view, before, is_settled = self._session.view, self._session.member, True
            try:
                if seating := self._seating_with_a_choice():
                    self._measure(view, seating)
                    is_settled = self._decide(view, seating, is_patient)
            except Exception as error:  # else a spare would wait for ever
                warn(f"Standby is off for this run, so all nodes train. It failed with {error!r}.")
                self._session.update(speed=None, standby="")
            if self._session.member != before and not self._session.troubled_seconds:
                with suppress(RdzvError):  # the heartbeat tries again
                    self._session.publish()
            return is_settled

    def _measure(self, view: View, seating: Seating) -> None:
        is_sitting = self._session.member.id in seating.sitting
        if is_sitting:
            self._announce(seating)
        else:
            self._meter.tend_links(seating)
        is_measuring = is_sitting and self._aligned_in == decisions.last_id(view)
        self._meter.publish(self._aligned_in if is_measuring else None, self._excess.seconds)

    def _decide(self, view: View, seating: Seating, is_patient: bool) -> bool:
        me, nodes = self._session.member, timed_nodes(seating)
        own = next((node for node in nodes if node.id == me.node), None)
        training = {each.node for each in seating.candidates if each.id in seating.sitting}
        self._has_seen_training |= bool(training)
        # With nobody at work, a choice among the first to be timed might have to be undone by a heal.
        is_incomplete = bool(own) and not training and len(nodes) < len({each.node for each in seating.candidates})
        has_waited = self._has_lasted("incomplete", is_incomplete, timeouts.timing_others)
        can_choose = len(nodes) >= seating.senior.min_nodes and training <= {node.id for node in nodes}
        if not (own and can_choose) or (is_incomplete and not has_waited):
            return bool(training)

        forecast, chosen = self._choose(view, seating, nodes)
        own = next(node for node in forecast.nodes if node.id == me.node)
        if own.is_training:
            self._excess.while_training(forecast)
            if forecast.is_far_off:
                self._meter.tend_links(seating)
            is_replaced = own not in chosen and all(node.is_training for node in chosen)
            may_leave = is_replaced and self._aligned_in == decisions.last_id(view)
            if self._has_lasted("leave", may_leave, timeouts.standby_doubt if is_patient else 0):
                self._stand_by(view, forecast, own, chosen)
            return True

        self._excess.while_spare(forecast, time.monotonic())
        doubt_seconds = OLDEST_RECORD_SECONDS if training else 0
        wanted = {
            node.id
            for node in nodes
            if node in chosen or selection.holds_later_state(forecast, node, chosen, doubt_seconds)
        }
        is_needed = len(training) < seating.senior.min_nodes
        if self._has_lasted("join", own.id in wanted, 0 if is_needed else timeouts.standby_doubt):
            self._session.update(standby="", decided_in=decisions.last_id(view))
            self._explained = None
        elif own.id not in wanted:
            self._stand_by(view, forecast, own, chosen)
        declared = {each.node for each in seating.candidates if decisions.has_asked_to_train(view, each)}
        is_open = not training and declared != wanted
        return self._has_lasted("open", is_open, timeouts.timing_others) or not is_open

    def _choose(self, view: View, seating: Seating, nodes: list[Node]) -> tuple[Forecast, list[Node]]:
        if self._choice is None or self._choice[0] is not view:
            step = max(node.step for node in nodes)
            forecast = Forecast(nodes, self._workload.traffic(step + 1), decisions.measured_step_seconds(view))
            self._choice = (
                view,
                forecast,
                selection.choose(forecast, seating.senior.min_nodes, self._workload.steps - step),
            )
        return self._choice[1:]

    def _stand_by(self, view: View, forecast: Forecast, own: Node, chosen: list[Node]) -> None:
        """The reason stays word for word while its gist does, as each new one is printed on every node."""
        reason, said = self._session.member.standby, self._explained
        seconds = forecast.step_seconds([node for node in forecast.nodes if node in chosen or node is own])
        gist = _Gist([node.id for node in chosen], forecast.traffic, forecast.pieces, seconds)
        if not (said and said[:-1] == gist[:-1] and isclose(said.seconds, seconds, rel_tol=0.5)):
            reason, self._explained = explain(forecast, own, chosen, self._workload.traffic_of_other_modes()), gist
        self._session.update(standby=reason, decided_in=decisions.last_id(view))
        self.has_stood_by = True

    def _announce(self, seating: Seating) -> None:
        spares = [each for each in seating.candidates if each.standby and seating.is_on_standby(each)]
        reasons = {each.node: each.standby for each in reversed(spares) if each.node != self._session.member.node}
        for node, reason in reasons.items():
            if self._announced.get(node) != reason:
                say(reason)
        self._announced = reasons

    def _has_lasted(self, condition: str, holds: bool, seconds: float) -> bool:
        if not holds:
            self._since.pop(condition, None)
            return False
        now = time.monotonic()
        return now - self._since.setdefault(condition, now) >= seconds
