"""task=images from end to end: training, its reports, train/predict.py and train/export.py."""

import csv
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

import rdzv
from tests.workload.checker import curves, newest
from tests.workload.job import Job
from tests.workload.pictures import COLOURS, noisy, save_model, save_pictures
from train import evaluate, export, predict
from train.hydra_app import run_with_hydra
from train.tasks.images import Images
from train.tasks.images.confusion import Confusion
from train.tasks.images.dataset import Pictures

RUN = Path("outputs/runs/it")
TASK = ["task=images", "task.model=base", "task.path=photos", "trainer.device=cpu"]
SHORT = ["run=it", "trainer.steps=8", "trainer.global_batch=12", "optimizer.lr=0.1"]


@pytest.fixture(autouse=True)
def with_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))
    save_pictures("photos")


@pytest.fixture
def script(monkeypatch, capsys):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["script.py", *arguments])
        capsys.readouterr()
        run_with_hydra(module.main) if module is evaluate else module.main()
        return "".join(capsys.readouterr())

    return run


def task(**changes):
    settings = {"model": "base", "path": "photos", "validation_fraction": 0.15, "crop": 0.5, "flip": True, "lr": 0.1}
    switches = {"freeze_backbone": False, "backbone_lr_factor": 0.01, "update_batch_norm": False}
    return Images(**settings | switches | changes)


def read_csv(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def plain_loop(steps, global_batch):
    """transformers' own model and loss, on whole batches. It shares only the samples with the product."""
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("base").double().eval()
    for parameter in model.classifier.parameters():
        torch.nn.init.zeros_(parameter)
    groups = [{"params": model.classifier.parameters()}, {"params": model.resnet.parameters(), "lr": 0.001}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, weight_decay=0.01)
    data, _ = task().build_data()
    loader = rdzv.Loader(data, rdzv.Order(len(data), global_batch, global_batch, seed=0), float_dtype=torch.float64)
    for step in range(1, steps + 1):
        (((pixels, labels), *_),) = loader.batches(step, rdzv.Share())
        optimizer.zero_grad()
        model(pixels, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


@pytest.mark.slow
def test_a_resumed_run_in_any_micro_batches_and_modes_ends_as_a_plain_loop_does(train_here):
    save_model("base")
    common = [*TASK, *SHORT, "task.backbone_lr_factor=0.01", "trainer.precision=fp64", "schedule=constant"]
    common += ["schedule.warmup_steps=0", "trainer.global_batch=23"]  # each epoch ends with a batch of one
    train_here(*common, "trainer.steps=3", "trainer.micro_batch=5")
    shutil.move("base", "moved")
    output = train_here(*common, "trainer.steps=6", "trainer.micro_batch=2", "task.model=moved", "parallel=fsdp")
    assert "Resuming from step 3" in output
    shutil.move("moved", "base")
    torch.testing.assert_close(load_file(rdzv.fetch_weights("it")), plain_loop(6, 23), rtol=0, atol=1e-9)
    assert [step for step, _ in curves(RUN)["val/confusion_matrix"]] == [3, 6]

    save_model("other", seed=1)
    with pytest.raises(rdzv.RdzvError, match=r"task\.model: weights with the hash \w+ here, weights with the hash"):
        train_here(*common, "task.model=other")
    settings = Path("base/preprocessor_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0, 0, 0]}))
    with pytest.raises(rdzv.RdzvError, match=r"preprocessing: .*\[0, 0, 0\]"):
        train_here(*common)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_a_run_reports_predicts_and_exports_alike(train_here, script, kind):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    save_model("base", kind)
    shutil.move("photos", "train")
    save_pictures("photos/val", count=3, first=20).joinpath("red/20.png").replace("photos/val/blue/really red.png")
    shutil.move("train", "photos")
    output = train_here(*TASK, *SHORT, "trainer.steps=16", "task.backbone_lr_factor=0.2")
    assert "Result: val/accuracy 0.8889" in output
    found = curves(RUN)
    assert found["val/balanced_accuracy"] == [(16, pytest.approx((3 / 4 + 1 + 1) / 3))]
    row = r"blue +4 +75% +100% +red \(1\)"
    assert re.search(row, found["val/classes"][0][1])
    evaluated = script(evaluate, *TASK, "trainer.init_from=it")
    assert re.search(f"(?s)val/accuracy 0.8889.*val/balanced_accuracy 0.9167.*{row}", evaluated)

    assert "Wrote 9 predictions" in script(predict, "it", "photos/val", "out.csv")
    header, *rows = read_csv("out.csv")
    assert header == ["file", "class", "chance of blue", "chance of grün", "chance of red"]
    assert [name for file, name, *_ in rows if name != Path(file).parent.name] == ["red"]

    assert "AutoModelForImageClassification.from_pretrained('new/model')" in script(export, "it", "new/model")
    shutil.rmtree("base")
    model = AutoModelForImageClassification.from_pretrained("new/model")
    pixels = AutoImageProcessor.from_pretrained("new/model")([Image.open(row[0]) for row in rows], return_tensors="pt")
    chances = model(**pixels).logits.softmax(dim=1)
    assert [model.config.id2label[index] for index in chances.argmax(dim=1).tolist()] == [row[1] for row in rows]
    torch.testing.assert_close(chances, torch.tensor([[*map(float, row[2:])] for row in rows]), rtol=0, atol=1e-5)
    assert "val/accuracy 0.8889" in script(evaluate, *TASK, "task.model=new/model", "trainer.init_from=it")
    torch.testing.assert_close(task(model="new/model").build_model().state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "changed"),
    [("task.freeze_backbone=true", set()), ("task.update_batch_norm=true", {"weight", "running_mean"})],
)
def test_what_a_setting_lets_the_backbone_change(train_here, setting, changed):
    before = load_file(save_model("base") / "model.safetensors")
    train_here(*TASK, *SHORT, setting, "trainer.global_batch=23", "trainer.steps=2")  # the second is a batch of one
    after, stem = newest(RUN)[1], "resnet.embedder.embedder.normalization"
    assert {
        key for key in ("weight", "running_mean") if (before[f"{stem}.{key}"] != after[f"{stem}.{key}"]).any()
    } == changed
    assert after["classifier.1.weight"].any()


@pytest.mark.slow
def test_only_training_pictures_are_augmented_and_by_the_seed():
    save_model("base")
    images = task()

    def draws(dataset):
        return [(rdzv.reseed(seed), dataset[0][0].numpy().tobytes())[1] for seed in range(8)]

    training, validation = images.build_data()
    assert draws(training) == draws(training)
    assert (len(set(draws(training))), len(set(draws(validation)))) == (8, 1)
    picture = Image.open(images.folder.training[0].path)
    both_ways = {images.preprocessor(each).numpy().tobytes() for each in (picture, ImageOps.mirror(picture))}
    assert set(draws(Pictures(images.folder.training, images.preprocessor, flip=True))) == both_ways


@pytest.mark.slow
def test_predictions_name_every_file_as_text_and_overwrite_nothing(train_here, script):
    save_model("base")
    Path("photos/red").rename("photos/=red")
    train_here(*TASK, *SHORT)
    for name in ("=1+1.png", "007", "@2.PNG"):
        noisy(COLOURS["red"], 0).save(name, "PNG")
    Path("cut.png").write_bytes(Path("007").read_bytes()[:99])
    output = script(predict, "it", "--best", "007", "*.[pP]*", "out.csv")
    assert re.search(r"(?s)Wrote 3 predictions.*cut\.png: .*truncated", output)
    expected = [*([f".{os.sep}{name}", "'=red"] for name in ("007", "=1+1.png", "@2.PNG")), ["cut.png", ""]]
    assert [row[:2] for row in read_csv("out.csv")[1:]] == expected

    mistakes = {
        ("007", "@2.PNG"): "File exists. The last argument names a new CSV file",
        ("nothing", "new.csv"): "no file or folder nothing",
        ("base", "new.csv"): "no pictures in base",
        ("cut.png", "new.csv"): "No picture can be read",
    }
    for arguments, error in mistakes.items():
        with pytest.raises(rdzv.RdzvError, match=error):
            script(predict, "it", *arguments)
    assert not Path("new.csv").exists()


@pytest.mark.slow
def test_an_export_takes_the_best_step_destroys_nothing_and_is_whole_or_absent(train_here, script, monkeypatch):
    save_model("base")
    shutil.move("photos", "train")
    for wrong, name in zip(["red", "blue", "grün"], COLOURS, strict=True):  # so that training makes it worse
        shutil.copytree(f"train/{name}", f"photos/val/{wrong}")
    shutil.move("train", "photos")
    train_here(*TASK, *SHORT, "trainer.eval_every=2")
    Path("mine/.git").mkdir(parents=True)
    assert "at step 2," in script(export, "it", "mine", "--best", "--merge")
    whole = [".git", "config.json", "model.safetensors", "preprocessor_config.json"]
    assert sorted(os.listdir("mine")) == whole
    torch.testing.assert_close(load_file("mine/model.safetensors"), load_file(rdzv.fetch_weights("it", step=2)))
    for taken in ("mine", "mine/config.json"):
        with pytest.raises(rdzv.RdzvError, match="not an empty folder"):
            script(export, "it", taken)

    shutil.move("base", "moved")
    shutil.copy(rdzv.fetch_weights("it"), "it.safetensors")
    with pytest.raises(rdzv.RdzvError, match="--base"):
        script(export, "it.safetensors", "second")
    script(export, "it.safetensors", "second", "--base=moved")
    assert sorted(os.listdir("second")) == whole[1:]

    def fill_the_disk(trained, base, folder, merge):
        (folder / "config.json").touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setitem(export.EXPORTERS, "images", fill_the_disk)
    Path("empty").mkdir()
    for folder in ("empty", "empty/new"):
        with pytest.raises(rdzv.RdzvError, match="No space left"):
            script(export, "it", folder, "--base=moved")
        assert os.listdir("empty") == []


def test_another_tasks_run_is_told_what_exports_it(train_here, script):
    train_here(*Job(steps=1).overrides(), "run=it")
    with pytest.raises(rdzv.RdzvError, match=r"run: rdzv export it weights\.safetensors"):
        script(export, "it", "model")
    assert not Path("model").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "change", "error"),
    [
        ("config.json", {"model_type": "gpt2"}, "a gpt2 model, with which transformers cannot classify"),
        ("config.json", {"model_type": "homemade"}, "transformers cannot load .*homemade"),
        ("config.json", {"model_type": "convnext", "num_stages": 2}, "belongs to another model"),
        ("preprocessor_config.json", {"do_resize": False}, "does not bring pictures to one size"),
        ("preprocessor_config.json", None, r"has no preprocessor_config\.json"),
    ],
)
def test_a_model_that_cannot_classify_is_explained(file, change, error):
    path = save_model("base") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change)) if change else path.unlink()
    with pytest.raises(rdzv.RdzvError, match=error):
        task().build_model()


@pytest.mark.parametrize(
    "setting", ["task.crop=0", "task.validation_fraction=15", "task.flip=no", "task.backbone_lr_factor=0"]
)
def test_a_wrong_setting_is_named(train_here, setting):
    with pytest.raises(rdzv.RdzvError, match=f"^{setting}: it must be"):
        train_here(*TASK, setting)


@pytest.mark.parametrize("classes", [3, 100, 2500])
def test_the_matrix_has_a_row_for_each_true_class(classes):
    """Every picture is taken for the last class, so only the last column is dark."""
    names = ["猫", "x" * 99, *map(str, range(2, classes))]
    confusion = Confusion(names, range(classes), [classes - 1] * classes)
    picture = confusion.picture()
    left, top, right, bottom = (
        picture.getchannel("R")
        .point(lambda red: 255 * (red == 8))
        .crop((picture.width // 2, 0, *picture.size))
        .getbbox()
    )
    assert bottom - top > 2 * (right - left)
    assert max(picture.size) <= 1500
    assert confusion.balanced_accuracy() == 1 / classes
    assert re.search(rf"1  猫 +1 +0% +- +{classes - 1} \(1\)", confusion.table())


@pytest.mark.slow
def test_a_real_pretrained_model_learns_from_one_picture_of_each_class(train_here, script):
    for folder, first in [("few", 0), ("new", 1)]:
        for name, stripes in {"across": (1, 16), "down": (16, 1)}.items():
            Path(folder, name).mkdir(parents=True)
            pattern = Image.frombytes("L", stripes, bytes([20 + 30 * first, 230] * 8))
            pattern.resize((200 + 50 * first, 200), Image.Resampling.NEAREST).save(Path(folder, name, "1.jpg"))
    model = ["task.model=microsoft/resnet-50", "task.freeze_backbone=true"]
    assert "23,512,130 parameters" in train_here("task=images", "task.path=few", *model, "run=it", "trainer.epochs=2")
    script(predict, "it", "new", "out.csv")
    assert [row[1] for row in read_csv("out.csv")[1:]] == ["across", "down"]
