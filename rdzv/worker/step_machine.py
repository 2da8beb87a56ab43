"""A step as a transaction. Replica and Team both run their steps here, each with its own reducer.

A step's reports are read `Reducer.delay` steps later. With no delay, its commit waits for them, and all workers commit
or none does. With a delay, each worker commits by itself, and all read the reports at the end of the same later step.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import NamedTuple

from rdzv.base.errors import GenerationBroken, RdzvError, diverged
from rdzv.data.bad_samples import BadSamples
from rdzv.data.base_loader import Loading
from rdzv.group.base import Gathering
from rdzv.health.watchdog import Watchdog
from rdzv.worker.per_sample import gather_rows
from rdzv.worker.progress import RunProgress
from rdzv.worker.reducers.base import Reducer, Sent
from rdzv.worker.reports import NO_REPORT, Outcome, Report, StepFlags, mean_metrics
from rdzv.worker.step import Step, Summarize, Tally

OnCommit = Callable[[Step, float, float], None]
"""Hears of a step that counts, with this worker's weight and that of the whole batch."""


class _Unheard(NamedTuple):
    """A step that this worker has committed, and whose reports it has yet to read."""

    step: Step
    own: Report
    tally: Tally
    summarize: Summarize | None
    reports: Gathering


class StepMachine:
    """Serves one group. For each step: `begin`, the loop's own work, the loop's `Step.commit`, and `end`."""

    def __init__(
        self,
        reducer: Reducer,
        progress: RunProgress,
        watchdog: Watchdog,
        *,
        own_flags: Callable[[], StepFlags],
        on_commit: OnCommit,
    ) -> None:
        self._reducer = reducer
        self._progress = progress
        self._watchdog = watchdog
        self._own_flags = own_flags
        self._on_commit = on_commit
        self._step: Step | None = None  # the one that the loop is working on
        self._result: Outcome | GenerationBroken | None = None  # of its commit
        self._bad_samples: BadSamples | None = None  # kept while a step is repeated
        self._unheard: deque[_Unheard] = deque()
        self._last_heard: Step | None = None

    @property
    def is_updating(self) -> bool:
        """Whether the loop may be half-way through changing the weights."""
        has_committed = isinstance(self._result, Outcome) and self._result.metrics is not None
        return has_committed and self._step is not None and not self._step.is_evaluation

    def begin(self) -> Step:
        reducer, is_evaluation = self._reducer, self._progress.evaluation_is_next
        number = self._progress.position.step + (0 if is_evaluation else 1)
        self._bad_samples = self._bad_samples or self._progress.bad_samples()
        self._step = Step(
            number,
            is_evaluation,
            share=reducer.begin(number, is_evaluation),
            loss_scale=reducer.scale.value,
            loading=Loading(self._bad_samples, self._watchdog.made_progress),
            during_last_backward=reducer.during_last_backward,
            on_commit=self._commit,
            is_delayed=reducer.delay > 0,
        )
        self._result = None
        reducer.buffers.remember()
        self._watchdog.begin("evaluating" if is_evaluation else "training")
        return self._step

    def end(self) -> Outcome:
        """The loop is done with the step. Raises `GenerationBroken` if a peer was lost."""
        self._watchdog.made_progress()
        self._watchdog.begin(None)
        if self._result is None:
            raise RdzvError("The loop must call step.commit() for each step, even with no micro-batch to work on.")
        self._step = None
        if isinstance(self._result, GenerationBroken):
            raise self._result
        outcome = self._hear_late(self._result) if self._unheard and not self._result.is_own_repeat else self._result
        self._progress.grant(outcome.requests)
        return outcome

    def drop_open_step(self) -> None:
        """For a loop that ends before its commit."""
        if self._step and self._result is None:
            self._reducer.buffers.roll_back()
        self.give_up_on_reports()

    def give_up_on_reports(self) -> None:
        """The group is over. This worker's own part of each unheard step stands in for the whole batch."""
        while self._unheard:
            step, own, *_ = self._unheard.popleft()
            step.loading.bad_samples.announce()
            step.metrics = mean_metrics([own])
            self._on_commit(step, own.weight, own.weight)

    def _commit(self, tally: Tally, summarize: Summarize | None) -> bool:
        """Whatever goes wrong, the state is left as `begin` found it."""
        step, reducer = self._step, self._reducer
        if step is None or self._result is not None:
            raise RdzvError("Call step.commit() once for each step.")
        sent = reducer.send(tally)
        self._watchdog.begin(None)  # a wait for the others is no hang
        try:
            flags = self._own_flags() | self._flags_for(step, tally, sent)
            found, stream_place = step.loading.bad_samples.found, step.loading.stream_place
            own = Report(tally.weight, tally.sums, flags, sent.details, found, stream_place, tally.requests)
            if reducer.delay:
                outcome = self._result = self._decide_alone(step, own, tally, summarize)
            else:
                reports = [Report(*each) for each in reducer.group.gather(own)]
                outcome = self._result = self._decide(step, reports, tally, summarize)
        except GenerationBroken as error:
            self._result = error
            reducer.buffers.roll_back()
            reducer.interrupted(error)
            return False
        except RdzvError:
            reducer.buffers.roll_back()
            raise
        if outcome.metrics is None:
            reducer.buffers.roll_back()
            return False

        self._progress.advance(outcome.metrics if step.is_evaluation else None)
        step.metrics, self._bad_samples = outcome.metrics, None
        if not reducer.delay:
            self._record(step, reports)
        self._watchdog.begin("reporting" if step.is_evaluation else "updating")
        return True

    def _flags_for(self, step: Step, tally: Tally, sent: Sent) -> StepFlags:
        if tally.is_void or self._finds_nan_samples(step, tally, sent):
            return StepFlags.REPEAT
        if not math.isfinite(sent.norm):
            return StepFlags.OVERFLOWED if self._reducer.scale.can_shrink else StepFlags.DIVERGED
        if sent.is_stale:
            return StepFlags.REPEAT
        return StepFlags.HAS_ROWS if tally.rows else StepFlags.NONE

    def _finds_nan_samples(self, step: Step, tally: Tally, sent: Sent) -> bool:
        if step.is_evaluation:
            return math.isnan(tally.loss) and step.loading.find_nan_samples()
        if math.isfinite(tally.loss) and (math.isfinite(sent.norm) or self._reducer.scale.can_shrink):
            return False
        self._reducer.buffers.roll_back()  # the NaN may have got into them
        return step.loading.find_nan_samples()

    def _decide(self, step: Step, reports: Sequence[Report], tally: Tally, summarize: Summarize | None) -> Outcome:
        reducer = self._reducer
        outcome = self._judge(step, reports)
        if outcome.metrics is None:
            reducer.retry(reports)
            return outcome
        self._add_rows(step, outcome.metrics, reports, tally, summarize)
        if step.is_evaluation:
            self._progress.require_monitored(outcome.metrics)
        reducer.finish(reports)
        if not step.is_evaluation:
            reducer.scale.succeeded()
        return outcome

    def _decide_alone(self, step: Step, own: Report, tally: Tally, summarize: Summarize | None) -> Outcome:
        """The outcome has no flags, and the metrics of the latest step that was heard."""
        reducer, group = self._reducer, self._reducer.group
        reports = [own if rank == group.rank else NO_REPORT for rank in range(group.size)]
        try:
            is_good = self._judge(step, reports).metrics is not None
        except RdzvError:
            with suppress(GenerationBroken):
                group.start_gather(own).wait()  # the others learn why, and stop too if the cause is the run's
            raise
        no_flags = [StepFlags.NONE] * group.size
        if not is_good:
            reducer.retry(reports)
            return Outcome(no_flags, is_own_repeat=True)
        reducer.finish_alone(own)
        reducer.scale.succeeded()
        self._unheard.append(_Unheard(step, own, tally, summarize, group.start_gather(own)))
        assert self._last_heard
        step.per_sample = self._last_heard.per_sample
        return Outcome(no_flags, dict(self._last_heard.metrics))

    def _hear_late(self, outcome: Outcome) -> Outcome:
        """Read the reports that are due. Before anything that all do together, wait for those of the later steps too.

        A worker raises a flag until it is acted on. So the newest flags are those that count, as with no delay.
        """
        must_catch_up = self._progress.evaluation_is_next or self._progress.is_at_end
        while len(self._unheard) > (0 if must_catch_up else self._reducer.delay):
            heard = self._hear_oldest()
            must_catch_up |= heard.needs_everyone
            outcome = heard if must_catch_up else outcome
        return outcome

    def _hear_oldest(self) -> Outcome:
        (step, _, tally, summarize, gathering), started = self._unheard[0], time.perf_counter()
        reports = [Report(*each) for each in gathering.values()]
        step.loading.bad_samples.known = self._progress.bad_samples().known  # as it would be with no delay
        try:
            outcome = self._judge(step, reports)
        except (GenerationBroken, RdzvError):
            self._reducer.buffers.roll_back()  # bad samples may have been tried on the model
            raise
        if outcome.metrics is None:
            raise GenerationBroken("a worker has stopped with an error")
        self._add_rows(step, outcome.metrics, reports, tally, summarize)
        self._reducer.heard_late(step.number, reports, time.perf_counter() - started)
        self._unheard.popleft()
        step.metrics = outcome.metrics
        self._record(step, reports)
        return outcome

    def _record(self, step: Step, reports: Sequence[Report]) -> None:
        reducer, self._last_heard = self._reducer, step
        self._progress.skip(step.loading.bad_samples.announce())
        self._on_commit(step, reducer.own_weight(reports), sum(each.weight for each in reducer.distinct(reports)))

    def _judge(self, step: Step, reports: Sequence[Report]) -> Outcome:
        """Raises if the run, or this worker, cannot go on."""
        reducer = self._reducer
        requests = reduce(or_, (each.requests for each in reports))
        outcome = Outcome([StepFlags(each.flags) for each in reports], requests=requests)
        if len(places := {each.stream_place for each in reports} - {""}) > 1:
            raise RdzvError(
                f"The PCs' streams differ: step {step.number} ends at {' or at '.join(sorted(places))}. "
                f"Here it is {step.loading.stream_place}. Give each PC the same, whole data."
            )
        if any(each.bad_samples for each in reports):
            self._agree_on_bad_samples(step.loading, reports)
        metrics = mean_metrics(reducer.distinct(reports))
        if not (step.is_evaluation or outcome.anyone(StepFlags.REPEAT)):
            if not math.isfinite(loss := metrics.get("loss", 0)):
                what = f"The loss turned {'NaN' if math.isnan(loss) else 'infinite'} at step {step.number}"
                raise reducer.error_for_loss(what, reports)
            if outcome.anyone(StepFlags.DIVERGED):
                raise diverged(f"The gradient turned NaN or infinite at step {step.number}.")
        is_void = outcome.anyone(StepFlags.REPEAT | StepFlags.OVERFLOWED)
        return outcome if is_void else Outcome(outcome.flags, metrics, requests=requests)

    def _add_rows(
        self,
        step: Step,
        metrics: dict[str, float],
        reports: Sequence[Report],
        tally: Tally,
        summarize: Summarize | None,
    ) -> None:
        """Give the step its `PerSample` rows, and add their summary to `metrics`."""
        reducer = self._reducer
        sources = [rank for rank, each in enumerate(reducer.distinct(reports)) if each.flags & StepFlags.HAS_ROWS]
        rows = step.per_sample = gather_rows(reducer.group, tally.rows, sources)
        if rows and summarize:
            summary = {name: float(value) for name, value in summarize(rows).items()}
            metrics |= reducer.group.broadcast_value(summary, source=0)

    def _agree_on_bad_samples(self, loading: Loading, reports: Sequence[Report]) -> None:
        """With too many, all workers stop, unless they can use those samples: then the fault is one PC's own."""
        bad, reported = loading.bad_samples, {name: why for each in reports for name, why in each.bad_samples.items()}
        if not bad.are_too_many(reported):
            bad.found |= reported
            return
        loading.try_samples(reported.keys() - bad.found.keys())
        counts = [len(each.bad_samples.keys() - bad.known) for each in reports]
        if bad.are_too_many() or self._reducer.group.rank == counts.index(max(counts)):
            raise bad.error()
        raise GenerationBroken("a worker has bad samples that are good here")
