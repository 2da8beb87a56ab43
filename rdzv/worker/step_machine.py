"""A step as a transaction. Replica and Team both run their steps here, each with its own reducer."""

import math
from collections.abc import Callable, Sequence

from rdzv.base.errors import GenerationBroken, RdzvError, diverged
from rdzv.data.bad_samples import BadSamples
from rdzv.data.base_loader import Loading
from rdzv.health.watchdog import Watchdog
from rdzv.worker.per_sample import gather_rows
from rdzv.worker.progress import RunProgress
from rdzv.worker.reducers.base import Reducer, Sent
from rdzv.worker.reports import Outcome, Report, StepFlags, mean_metrics
from rdzv.worker.step import Step, Summarize, Tally

OnCommit = Callable[[Step, float, float], None]
"""Hears of a step that counts, with this worker's weight and that of the whole batch."""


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
        )
        self._result = None
        reducer.buffers.remember()
        self._watchdog.begin("evaluating" if is_evaluation else "training")
        return self._step

    def end(self) -> Outcome:
        """The loop is done with the step. Raises `GenerationBroken` if that is why its commit failed."""
        self._watchdog.made_progress()
        self._watchdog.begin(None)
        if self._result is None:
            raise RdzvError("The loop must call step.commit() for each step, even with no micro-batch to work on.")
        self._step = None
        if isinstance(self._result, GenerationBroken):
            raise self._result
        return self._result

    def drop_open_step(self) -> None:
        """For a loop that ends before its commit."""
        if self._step and self._result is None:
            self._reducer.buffers.roll_back()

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
            own = Report(tally.weight, tally.sums, flags, sent.details, found, stream_place)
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

        self._progress.advance(outcome.metrics if step.is_evaluation else None, step.loading.bad_samples.announce())
        step.metrics, self._bad_samples = outcome.metrics, None
        self._on_commit(step, reducer.own_weight(reports), sum(each.weight for each in reducer.distinct(reports)))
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
        outcome = Outcome([StepFlags(each.flags) for each in reports])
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
        if outcome.anyone(StepFlags.REPEAT | StepFlags.OVERFLOWED):
            reducer.retry(reports)
            return outcome

        sources = [rank for rank, each in enumerate(reducer.distinct(reports)) if each.flags & StepFlags.HAS_ROWS]
        rows = gather_rows(reducer.group, tally.rows, sources)
        if rows and summarize:
            summary = {name: float(value) for name, value in summarize(rows).items()}
            metrics |= reducer.group.broadcast_value(summary, source=0)
        if step.is_evaluation:
            self._progress.require_monitored(metrics)
        reducer.finish(reports)
        if not step.is_evaluation:
            reducer.scale.succeeded()
        step.per_sample = rows
        return Outcome(outcome.flags, metrics)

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
