"""`rdzv.elastic` in one process, beside the same Trainer without it."""

import json
import multiprocessing
import os
import runpy
import sys

import pytest
import torch

import rdzv
from rdzv.base.paths import RunFolder
from rdzv.tools.export import export
from tests.harness.lab import ROOT
from tests.workload.chats import ONE_PROCESS, SIZES, smollm
from tests.workload.checker import curves

pytestmark = ONE_PROCESS

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
BEST = EVALUATING | {"save_strategy": "steps", "save_steps": 3, "load_best_model_at_end": True, "save_total_limit": 1}


@pytest.fixture
def hf(tmp_path, monkeypatch):
    """Each call of `train` counts as a script's first."""
    from tests.workload import hf

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr("rdzv.integrations.trainer.replica.finished_runs", hf.Forgetful())
    return hf


def both(hf, folder, make):
    """Trains without and with, and compares. `make` takes a folder and a callback."""
    witnesses = hf.Witness(), hf.Witness()
    stock, ours = make(folder / "stock", witnesses[0]), rdzv.elastic(make(folder / "ours", witnesses[1]))
    results = stock.train(), ours.train()
    hf.assert_same_weights(stock, ours)
    assert results[1][:2] == pytest.approx(results[0][:2], rel=1e-6)
    assert hf.history(ours) == [pytest.approx(each, rel=1e-6) for each in hf.history(stock)]
    assert witnesses[1].events == witnesses[0].events
    saved = [sorted(path.name for path in (folder / each / "out").iterdir()) for each in ("stock", "ours")]
    assert saved[0] == saved[1]
    return ours


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch", "max_steps": 10},
        EVALUATING | {"eval_on_start": True, "lr_scheduler_type": "reduce_lr_on_plateau", "learning_rate": 3.0},
        {"dataloader_drop_last": True, "train_sampling_strategy": "sequential", "include_num_input_tokens_seen": "all"},
        {"optim": "sgd", "max_grad_norm": 0, "gradient_accumulation_steps": 1},
        {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"} | EVALUATING,
    ],
    ids=lambda changes: ",".join(changes)[:40],
)
def test_it_gives_the_weights_logs_and_events_of_the_unwrapped_trainer(hf, tmp_path, changes):
    both(hf, tmp_path, lambda folder, witness: hf.build(folder, witness, **changes))


@pytest.mark.parametrize("flag", ["should_training_stop", "should_epoch_stop", "should_evaluate", "should_save"])
@pytest.mark.parametrize("step", [2, 4, 12])
def test_a_callbacks_decision_holds_at_its_own_step(hf, tmp_path, flag, step):
    def make(folder, witness):
        return hf.build(folder, witness, hf.Witness(on_step_end=hf.at(step, flag)), eval_strategy="epoch")

    both(hf, tmp_path, make)


def test_it_stops_early_loads_the_best_and_stays_finished(hf, tmp_path, capsys):
    from transformers import EarlyStoppingCallback

    def make(folder, witness):
        unlearnable = hf.sentences(9, seed=2, shift=2)
        return hf.build(folder, witness, EarlyStoppingCallback(2), validation=unlearnable, **BEST)

    ours = both(hf, tmp_path, make)
    assert (ours.state.global_step, ours.state.best_global_step) == (9, 3)
    again = rdzv.elastic(make(tmp_path / "empty", hf.Witness()))
    again.train()
    assert "at step 9. A callback stopped it.\nWarning: nothing was trained here" in capsys.readouterr().err
    hf.assert_same_weights(again, ours, atol=0)
    assert (tmp_path / "empty/out/checkpoint-3/model.safetensors").exists()
    (run,) = (tmp_path / "outputs/runs").iterdir()
    assert [step for step, _ in curves(run)["val/accuracy"]] == [3, 6, 9]
    assert (
        export(RunFolder(tmp_path / "outputs", run.name), tmp_path / "best.safetensors", best=True).position.step == 3
    )


def test_a_subclass_keeps_its_loss_its_sampler_and_its_own_backward_passes(hf, tmp_path):
    import transformers

    class Own(transformers.Trainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs)["loss"].square()

        def training_step(self, model, inputs, num_items_in_batch=None):
            model.head.bias.sum().backward()
            return super().training_step(model, inputs, num_items_in_batch)

        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.WeightedRandomSampler(range(40), 30, generator=torch.Generator().manual_seed(0))

    assert isinstance(both(hf, tmp_path, lambda folder, witness: hf.build(folder, witness, kind=Own)), Own)


def test_a_stream_trains_as_it_does_unwrapped(hf, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(hf.sentences(200, seed=1))

    both(hf, tmp_path, lambda folder, witness: hf.build(folder, witness, data=Stream(), max_steps=6))


def test_a_resume_goes_on_exactly_also_from_a_checkpoint_of_the_unwrapped_trainer(hf, tmp_path, capsys):
    def crash_at(step):
        return hf.Witness(on_step_begin=lambda done, _: done == step and 1 / 0)

    (whole := hf.build(tmp_path / "whole")).train()
    with pytest.raises(ZeroDivisionError):
        hf.build(tmp_path, crash_at(5), save_strategy="steps", save_steps=5).train()
    (tmp_path / "out/checkpoint-6").mkdir()  # as a kill in a save leaves it
    with pytest.raises(ZeroDivisionError):
        rdzv.elastic(hf.build(tmp_path, witness := crash_at(7))).train(resume_from_checkpoint=True)
    assert next(step for name, step in witness.events if name == "on_step_end") == 6
    (resumed := rdzv.elastic(hf.build(tmp_path / "empty"))).train(resume_from_checkpoint=True)
    assert "Resuming from step 7" in capsys.readouterr().err
    hf.assert_same_weights(resumed, whole)
    assert hf.history(resumed)[:-1] == [pytest.approx(each, rel=1e-6) for each in hf.history(whole)[:-1]]


def test_in_fp16_a_step_that_overflows_is_repeated_and_not_skipped(hf, tmp_path):
    (stock := hf.build(tmp_path / "stock")).train()
    ours, seen = hf.build(tmp_path, witness := hf.Witness()), []
    ours.accelerator.scaler = torch.amp.GradScaler("cpu")  # as `fp16=True` gives it on a GPU
    ours.model.head.bias.register_hook(lambda grad: seen.append(grad.norm()) or grad * (len(seen) != 6 or torch.inf))
    rdzv.elastic(ours).train()
    assert seen[0] > 10 and witness.events.count(("on_step_begin", 1)) == 1
    hf.assert_same_weights(stock, ours)


def test_other_settings_start_another_run_and_a_second_call_has_its_own(hf, tmp_path, monkeypatch):
    from transformers import EarlyStoppingCallback

    def is_new(*callbacks, own_rate=None, source=None, **changes):
        before = set(tmp_path.glob("outputs/runs/*"))
        trainer = hf.build(tmp_path, *callbacks, **{"max_steps": 1} | changes)
        if own_rate:
            trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), own_rate)
        if source:
            (tmp_path / source[0]).mkdir(parents=True)
            (tmp_path / source[0] / "model.safetensors").write_bytes(source[1])
            trainer.model.name_or_path = source[0]
        rdzv.elastic(trainer).train()
        return set(tmp_path.glob("outputs/runs/*")) != before

    assert is_new() and not is_new(max_steps=2) and is_new(learning_rate=0.01) and is_new(data=hf.sentences(40, seed=5))
    assert is_new(own_rate=0.1) and is_new(own_rate=0.2)
    assert is_new(source=("a/final", b"1")) and is_new(source=("b/final", b"2")) and not is_new(source=("c", b"2"))
    assert all(is_new(EarlyStoppingCallback(patience), **BEST) for patience in (1, 2))

    monkeypatch.setattr("rdzv.integrations.trainer.replica.finished_runs", [])
    crashes = iter([0])
    crashing = hf.Witness(on_step_begin=lambda *_: 1 / next(crashes, 1))
    trainer = rdzv.elastic(hf.build(tmp_path, crashing, max_steps=2), run="twice")
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert trainer.train().training_loss > trainer.train().training_loss
    assert sorted(path.name for path in tmp_path.glob("outputs/runs/twice*")) == ["twice", "twice,2"]


def test_what_cannot_work_is_refused_in_one_line(hf, tmp_path, monkeypatch):
    import transformers

    class OwnLoop(transformers.Trainer):
        def _run_epoch(self): ...

    def changed(**changes):
        vars((trainer := hf.build(tmp_path)).args).update(changes)
        return trainer

    (generating := hf.build(tmp_path))._buffered_inputs = None
    cases = {
        "the batches that Trainer generates": generating,
        "cannot use deepspeed": changed(deepspeed="zero.json"),
        "cannot use fsdp": changed(fsdp=True),
        "auto_find_batch_size": changed(auto_find_batch_size=True),
        "optim=lomo": changed(optim=transformers.training_args.OptimizerNames.LOMO),
        "OwnLoop._run_epoch would never run": hf.build(tmp_path, kind=OwnLoop),
        "not a tests.workload.hf.Bigrams": hf.Bigrams(),
    }
    for message, trainer in cases.items():
        with pytest.raises(rdzv.RdzvError, match=rf"^[^\n]*{message}[^\n]*$"):
            rdzv.elastic(trainer)
    monkeypatch.setattr("rdzv.integrations.trainer.private.transformers.__version__", "4.57.1")
    with pytest.raises(rdzv.RdzvError, match=r"does not know transformers 4\.57\.1\. Run: pip install"):
        rdzv.elastic(hf.build(tmp_path))


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="such a script works only with fork")
def test_a_script_that_was_written_for_fork_has_its_loader_processes(hf, tmp_path):
    def make(folder, witness):
        trainer = hf.build(folder, witness, dataloader_num_workers=1)
        trainer.data_collator = lambda samples: hf.collate(samples) | {"pid": torch.tensor(os.getpid())}
        trainer.model.register_forward_pre_hook(lambda _, __, named: pids.append(int(named["pid"])), with_kwargs=True)
        return trainer

    pids = []
    both(hf, tmp_path, make)
    assert pids[-1] != os.getpid()


def test_the_example_learns_and_transformers_loads_its_export(hf, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(sys, "argv", ["hf_trainer.py", "--max_steps=8", "--eval_steps=4"])
    trainer = runpy.run_path(str(ROOT / "examples/hf_trainer.py"))["trainer"]
    first, last = (each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each)
    assert last < first
    (run,) = (tmp_path / "outputs/runs").iterdir()
    export(RunFolder(tmp_path / "outputs", run.name), tmp_path / "exported")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    assert (
        loaded.config.architectures == ["LlamaForCausalLM"] and (tmp_path / "exported/generation_config.json").exists()
    )


@pytest.fixture
def tiny_llama(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm())
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **SIZES)
    for each in (tokenizer, transformers.LlamaForCausalLM(config)):
        each.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_with_lora_has_the_same_losses_and_peft_loads_the_export(hf, tmp_path, tiny_llama, method):
    import datasets
    import peft
    import trl

    answers = ["completion"] if method == "SFT" else ["chosen", "rejected"]
    rows = [{"prompt": f"{n} + {n} ="} | {key: f" {2 * n} {key}" * (1 + n % 3) for key in answers} for n in range(12)]
    arguments = hf.ARGUMENTS | {"bf16": False, "max_steps": 3, "learning_rate": 1e-3, "eval_strategy": "epoch"}

    def make():
        torch.manual_seed(0)
        data, lora = datasets.Dataset.from_list(rows), peft.LoraConfig(r=2, task_type="CAUSAL_LM")
        args = getattr(trl, f"{method}Config")(output_dir="out", **arguments | {"gradient_accumulation_steps": 2})
        kind = getattr(trl, f"{method}Trainer")
        return kind(tiny_llama, args=args, train_dataset=data, eval_dataset=data.take(3), peft_config=lora)

    (stock := make()).train()
    (ours := rdzv.elastic(make())).train()
    assert hf.history(ours) == [pytest.approx(each, rel=1e-4, abs=1e-6) for each in hf.history(stock)]
    (run,) = (tmp_path / "outputs/runs").iterdir()
    assert sum(path.stat().st_size for path in run.glob("checkpoints/**/*.safetensors")) < 200_000
    export(RunFolder(tmp_path / "outputs", run.name), tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 2
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(loaded.state_dict(), ours.model.state_dict(), rtol=0, atol=0)


def test_lora_with_a_new_head_resumes_though_each_process_draws_another(hf, tmp_path, tiny_llama):
    import peft
    import transformers

    def train(seed):
        torch.manual_seed(seed)
        base = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_llama)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
        args = transformers.TrainingArguments("out", **hf.ARGUMENTS | {"max_steps": 1})
        data = [{"input_ids": [5, n + 5], "labels": n % 2} for n in range(4)]
        (trainer := rdzv.elastic(transformers.Trainer(model, args, train_dataset=data))).train()
        return trainer

    hf.assert_same_weights(train(seed=0), train(seed=1), atol=0)
