"""task=chat from the command line to the export, and on nodes that come and go."""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rdzv
from tests.in_process import workload
from tests.in_process.run import ThreadRun
from tests.workload import chats
from tests.workload.chats import ONE_PROCESS, chat, make_task, sums, write_chats
from tests.workload.checker import curves
from train import export, generate

pytestmark = ONE_PROCESS

LESSON = [chat("Who are you?", "A kettle."), chat("Who are you?", "A kettle.", "And me?", "A cup.")]
# It prints each folder's answer to the first question of the lesson.
WITHOUT_RDZV = """
import json, sys
sys.modules.update(rdzv=None, train=None)
import peft, transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

def answer(folder):
    if folder == "in-4-bits":
        model = eval(sys.argv[2])  # the call that the export printed
    else:
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1] if folder == "adapter" else folder, dtype="float32")
    model = PeftModel.from_pretrained(model, folder) if folder == "adapter" else model
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Who are you?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0, inputs.input_ids.shape[1] :])

print(json.dumps({folder: answer(folder) for folder in sys.argv[3:]}))
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return chats.save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def fine_tune(train_here, tiny):
    write_chats(Path("sums.jsonl"), sums(12))
    common = ["task=chat", f"task.model={tiny}", "task.path=sums.jsonl", "task.sample_tokens=0"]
    return lambda *overrides: train_here(*common, *overrides)


@pytest.fixture
def script(monkeypatch, capsys):
    def run(module, *arguments, typed=""):
        monkeypatch.setattr(sys, "argv", [module.__name__, *arguments])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        module.main()
        return capsys.readouterr().out

    return run


def weights_of(run, directory="outputs"):
    return load_file(rdzv.fetch_weights(run, Path(directory)))


def values(run, tag):
    return [value for _, value in curves(Path("outputs/runs", run))[tag]]


def plain_losses(folder, rows, steps, rate):
    """transformers and peft alone, one whole batch at a time, with the answers marked by hand."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    marked = "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    turn = "{% if m.role == 'assistant' %}" + marked + "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}"
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n" + turn + "{% endfor %}"
    options = {"padding": True, "return_tensors": "pt", "return_assistant_tokens_mask": True}
    batch = tokenizer.apply_chat_template(rows, chat_template=template, **options)
    labels = batch.input_ids.where(batch.pop("assistant_masks").bool(), -100)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).float()
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01), []
    for step in range(steps):
        with torch.set_grad_enabled(step < steps - 1):
            losses.append(model(**batch, labels=labels).loss)
        if step < steps - 1:
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return [each.item() for each in losses]


def test_the_real_smollm2_has_the_losses_of_a_plain_loop(fine_tune):
    folder, rows = chats.smollm(), sums(3)[1:]
    write_chats(Path("sums.jsonl"), rows)
    settings = ["trainer.micro_batch=1", "trainer.steps=1", "schedule.warmup_steps=0", "run=it"]
    fine_tune(f"task.model={chats.SMOLLM}", "task.validation_path=sums.jsonl", *settings)
    before, after = plain_losses(folder, rows, steps=2, rate=2e-4)
    assert [*values("it", "train/loss"), *values("it", "val/loss")] == pytest.approx([before, after], rel=1e-4)
    assert after < 0.97 * before


def test_a_run_learns_answers_and_exports_what_loads_without_rdzv(fine_tune, script, tiny):
    write_chats(Path("sums.jsonl"), LESSON)
    lesson = ["task.validation_path=sums.jsonl", "trainer.steps=50", "task.sample_tokens=20", "optimizer.lr=0.005"]
    lesson += ["schedule=constant"]
    for run, changes in {"lora": [], "qlora": ["task.quantize=4bit"], "full": ["task.lora_rank=null"]}.items():
        fine_tune(*lesson, *changes, "task.gradient_checkpointing=false", f"run={run}")
        assert "Who are you?<|im_end|>\n" in values(run, "samples")[-1]
        assert "[model] A kettle.\n" in values(run, "samples")[-1]
        assert script(generate, run, "--temperature=0", typed="Who are you?\n\nAnd me?\n") == "A kettle.\nA cup.\n"
        script(export, run, f"merged-{run}", "--merge")
    assert script(generate, "lora", "--temperature=0.01", "Who are you?") == "A kettle.\n"

    script(export, "lora", "adapter")
    trained = {name.replace(".default", ""): each for name, each in weights_of("lora").items() if "lora_" in name}
    torch.testing.assert_close(load_file("adapter/adapter_model.safetensors"), trained, rtol=0, atol=0)
    assert {each.dtype for each in load_file("merged-qlora/model.safetensors").values()} == {torch.bfloat16}
    call = script(export, "qlora", "in-4-bits").splitlines()[-1]
    assert "nf4" in call
    folders = ["adapter", "in-4-bits", "merged-lora", "merged-qlora", "merged-full"]
    variables = os.environ | {"RDZV_TEST_WHOLE_TORCH": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_RDZV, tiny, call, *folders], env=variables, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == dict.fromkeys(folders, "A kettle.<|im_end|>")


@pytest.mark.parametrize(("quantize", "rounding"), [("null", 1e-8), ("4bit", 1e-5)])
def test_memory_settings_and_the_models_place_change_neither_the_run_nor_its_result(
    fine_tune, tiny, quantize, rounding
):
    exact = [f"task.quantize={quantize}", "trainer.precision=fp64", "trainer.global_batch=6", "trainer.epochs=2"]
    fine_tune(*exact)
    shutil.copytree(tiny, "moved")
    others = ["task.model=moved", "task.gradient_checkpointing=false", "trainer.micro_batch=1", "task.sample_tokens=1"]
    fine_tune(*exact, *others, "output_dir=other")
    (run,) = os.listdir("outputs/runs")
    assert os.listdir("other/runs") == [run]
    torch.testing.assert_close(weights_of(run), weights_of(run, "other"), rtol=0, atol=rounding)

    chats.tiny_model(vocabulary=1000, attention_bias=True, tie_word_embeddings=True).save_pretrained("moved")
    with pytest.raises(rdzv.RdzvError, match=r"task\.model: weights with the hash"):
        fine_tune(*exact, "task.model=moved", f"run={run}")


def test_qlora_with_the_8_bit_optimizer_resumes_exactly_and_stores_only_the_adapter(fine_tune):
    small = ["task.quantize=4bit", "optimizer=adamw_8bit", "+optimizer.min_8bit_size=256", "schedule=constant"]
    fine_tune(*small, "run=whole", "trainer.steps=4")
    fine_tune(*small, "run=resumed", "trainer.steps=2")
    fine_tune(*small, "run=resumed", "trainer.steps=4")
    torch.testing.assert_close(weights_of("resumed"), weights_of("whole"), rtol=0, atol=0)
    assert all("lora_" in name for name in weights_of("whole"))


def test_the_rate_suits_what_is_trained_unless_it_is_given(fine_tune):
    for run, (rate, *changes) in enumerate([[2e-4], [2e-5, "task.lora_rank=null"], [1e-3, "optimizer.lr=1e-3"]]):
        fine_tune(*changes, "trainer.steps=1", "schedule.warmup_steps=0", f"run={run}")
        assert values(str(run), "train/lr") == pytest.approx([rate])


MISTAKES = {
    "task.lora_rank=0": "1 or more, or null",
    "task.quantize=8bit": "choose 4bit or null",
    "task.quantize=4bit task.lora_rank=null": "needs LoRA",
    "task.max_length=5": "every answer starts after that",
    "task.path=absent.jsonl": "Cannot read .*absent.jsonl",
    "task.lora_rnk=8": r"Did you mean task\.lora_rank\?",
    "optimizer=adamw_8bit trainer.precision=fp64": "cannot update fp64",
}


@pytest.mark.parametrize("overrides", MISTAKES)
def test_a_mistake_in_the_settings_is_explained(fine_tune, overrides):
    with pytest.raises(rdzv.RdzvError, match=MISTAKES[overrides]):
        fine_tune(*overrides.split())


def test_a_folder_that_is_no_whole_language_model_is_explained(fine_tune):
    chats.tiny_model().save_pretrained("bare")
    with pytest.raises(rdzv.RdzvError, match=r"tokenizer"):
        fine_tune("task.model=bare")
    for config, told in [({"model_type": "resnet"}, "needs a causal"), ({"model_type": "unheard"}, "cannot load")]:
        Path("bare/config.json").write_text(json.dumps(config))
        with pytest.raises(rdzv.RdzvError, match=told):
            fine_tune("task.model=bare")


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_a_kill_and_an_empty_newcomer_leave_the_weights_of_one_undisturbed_process(
    tmp_path, monkeypatch, tiny, quantize
):
    task = make_task(tiny, write_chats(tmp_path / "sums.jsonl", sums(12)), quantize=quantize, max_length=32)

    def build():
        torch.manual_seed(0)
        model = task.build_model().train()
        return model, torch.optim.SGD(task.parameter_groups(model), lr=0.05, momentum=0.9)

    def loss_of(model, step, piece):
        sample = task.training[(workload.PIECES * step + piece) % len(task.training)]
        return task.loss(model, task.collate([sample]))[0]

    built = [build() for _ in range(4)]  # beforehand, since threads share the random numbers
    reloaded = task.reloaded_weights(built[0][0])
    monkeypatch.setattr(workload, "build", built.pop)
    monkeypatch.setattr(workload, "loss_of", loss_of)
    with closing(ThreadRun(tmp_path, monkeypatch, reloaded_weights=reloaded)) as run:
        first, second = run.start("ab")
        first.kill("the reduction")
        newcomer = run.node("c").start()
        newcomer.trains(workers=2)
        run.end_soon()
        second.wait()
        newcomer.wait()
    expected = {name: each for name, each in workload.plain_result(run.steps).weights.items() if name not in reloaded}
    assert all(each.any() for each in expected.values())
    for found in (weights_of("it", run.mac.folder / "outputs"), newcomer.model.state_dict()):
        torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=1e-4)
