"""torch's schedulers as `schedule`, against plain loops."""

import pytest
from torch.optim import lr_scheduler

import rdzv
from tests.in_process.trainers import case, make_trainer, through_faults
from tests.workload.optimizing import RUN, adamw, plain_steps, using, validation_loss, values
from tests.workload.ordinary import Regression, assert_ends_as, first_model

TORCH = "torch.optim.lr_scheduler"
SMALL = [*case(Regression), "run=it"]


def choose(schedule):
    return [f"schedule={schedule}" if each.startswith("schedule=") else each for each in SMALL]


def halving(epoch):
    return 0.5 ** (epoch // 5)


def linear_decay(optimizer, num_training_steps):
    """Shaped as the functions of transformers are."""
    return lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / num_training_steps)


class Unvalidated(Regression):
    def build_data(self):
        return super().build_data()[0], None


@pytest.mark.slow
def test_one_cycle_takes_the_runs_length_and_each_groups_rate_through_faults(tmp_path):
    head = "+optimizer.parameter_groups.head={params:'2',lr:0.03}"
    run = through_faults(tmp_path, [*choose("one_cycle"), head])
    model = first_model(task := Regression())
    optimizer = adamw([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
    scheduler, rates = lr_scheduler.OneCycleLR(optimizer, [0.002, 0.03], total_steps=12), []
    for _ in plain_steps(task, model, optimizer):
        rates.append(scheduler.get_last_lr()[1])
        scheduler.step()
    assert_ends_as(run.mac.run_folder, model)
    assert values(run.mac.run_folder, "train/lr/head") == pytest.approx(rates)


def plain_plateau(mode):
    model = first_model(task := Regression())
    optimizer = adamw(model.parameters())
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=1)
    for step, _ in plain_steps(task, model, optimizer):
        if step % 2 == 0:
            scheduler.step(validation_loss(task, model))
    assert optimizer.param_groups[0]["lr"] < 0.001
    return model


PLATEAU = [*choose("plateau"), "schedule.patience=1", "trainer.eval_every=2", "trainer.monitor_mode=max"]


@pytest.mark.slow
def test_a_plateau_follows_the_monitor_through_faults(tmp_path):
    assert_ends_as(through_faults(tmp_path, PLATEAU, kill_at=6, stop_at=9).mac.run_folder, plain_plateau("max"))


def test_a_plateau_ignores_the_last_evaluation_of_a_run_that_is_then_extended_and_fixes_the_interval(train_here):
    train_here(*PLATEAU, "trainer.steps=5")
    train_here(*PLATEAU)
    assert_ends_as(RUN, plain_plateau("max"))
    with pytest.raises(rdzv.RdzvError, match="eval_every: 3 here, 2 there"):
        train_here(*PLATEAU, "trainer.eval_every=3")


def sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def chain(optimizer):
    parts = [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.MultiStepLR(optimizer, [2, 9])]
    return lr_scheduler.ChainedScheduler(parts)


COMPOSED = {
    "sequence": (
        using(
            "schedule",
            f"{TORCH}.SequentialLR",
            milestones="[3]",
            schedulers=f"[{{_target_:{TORCH}.LinearLR,total_iters:3}},{{_target_:{TORCH}.CosineAnnealingLR}}]",
        ),
        sequence,
    ),
    "chain": (
        using(
            "schedule",
            f"{TORCH}.ChainedScheduler",
            schedulers=f"[{{_target_:{TORCH}.ExponentialLR,gamma:0.9}},{{_target_:{TORCH}.MultiStepLR,milestones:[2,9]}}]",
        ),
        chain,
    ),
    "lambda": (
        using("schedule", f"{TORCH}.LambdaLR", lr_lambda=f"{{_target_:{__name__}.halving,_partial_:true}}"),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, halving),
    ),
    "function": (using("schedule", f"{__name__}.linear_decay"), lambda optimizer: linear_decay(optimizer, 12)),
    "warm-up": (
        [f"schedule._target_={TORCH}.ExponentialLR", "+schedule.gamma=0.9", "schedule.warmup_steps=4"],
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch * min(1, (epoch + 1) / 4)),
    ),
}


@pytest.mark.parametrize("kind", COMPOSED)
def test_a_composed_scheduler_resumes(train_here, kind):
    overrides, make_scheduler = COMPOSED[kind]
    train_here(*SMALL, *overrides, "checkpoint.every_seconds=0", "checkpoint.keep=20")
    *_, kept = (each for each in sorted(RUN.glob("checkpoints/step-*")) if each.name < "step-00000009")
    for later in [each for each in RUN.glob("checkpoints/step-*") if each > kept]:
        later.rename(later.with_name(f"old-{later.name}"))
    assert "Resuming from step" in train_here(*SMALL, *overrides)

    model = first_model(task := Regression())
    scheduler = make_scheduler(optimizer := adamw(model.parameters()))
    for _ in plain_steps(task, model, optimizer):
        scheduler.step()
    assert_ends_as(RUN, model)


def test_a_run_whose_schedule_took_its_length_cannot_be_extended(train_here):
    train_here(*choose("one_cycle"), "trainer.steps=5")
    with pytest.raises(rdzv.RdzvError, match="the schedule's length in steps: 12 here, 5 there"):
        train_here(*choose("one_cycle"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*choose("one_cycle"), "+schedule.total_steps=11"], "ends after 11 steps .* must last for 12"),
        ([*choose("one_cycle"), "schedule.pct_start=7"], "OneCycleLR refuses its settings"),
        ([*choose("plateau"), f"task._target_={__name__}.Unvalidated"], "needs validation data"),
        ([*SMALL, *COMPOSED["sequence"][0], "schedule.milestones=[1,2]"], "schedule.milestones"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_at_the_start(overrides, message):
    with pytest.raises(rdzv.RdzvError, match=message):
        make_trainer(overrides)
