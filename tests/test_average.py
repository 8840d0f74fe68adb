import argparse
import json
import logging
import shutil

import numpy as np
import pytest
import torch

import ckpt_fast as cf
from tests.helpers import (
    assert_identical,
    assert_within_contract,
    cli,
    load,
    python,
    save,
    save_model,
    state,
)


@pytest.fixture
def run(tmp_path):
    """A Trainer's output directory, whose checkpoints hold their step."""
    for step in (4, 8, 12, 100):
        folder = save_model(
            tmp_path / "run" / f"checkpoint-{step}",
            {"w": torch.tensor(float(step))},
            config={"a": 1},
        )
        for name in ("training_args.bin", "optimizer.pt", "rng_state.pth"):
            (folder / name).write_bytes(b"never read")
        log = [
            {"step": 4, "eval_loss": 3, "eval_score": 0.5},
            {"step": 8, "eval_loss": 1, "eval_score": 0.1},
        ]
        log += [{"step": 12, "eval_loss": 2, "eval_score": 0.9}, {"step": 100, "loss": 0}]
        progress = {"global_step": step, "best_metric": 0.9, "log_history": log}
        (folder / "trainer_state.json").write_text(json.dumps(progress))
    return tmp_path / "run"


def value(blend):
    return blend.state_dict()["w"].item()


def test_natural_order_and_each_weighting(run, tmp_path):
    paths = sorted(run.iterdir())
    assert value(cf.average(paths)) == 31
    assert value(cf.average(run, last=2)) == value(cf.average(f"{run}/checkpoint-*", 2)) == 56
    assert value(cf.average(paths, ema=0.5)) == ((4 + 8) / 2 + 12) / 4 + 50
    assert value(cf.average(paths, weights=[3, 1, 0, 0])) == 5
    cli("average", *paths, "--last", "3", "--ema", "0", "-o", out := tmp_path / "out")
    assert (load(out)["w"], sorted(path.name for path in out.iterdir())) == (
        100,
        ["config.json", "model.safetensors"],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last": 0}, "from 1 up"),
        ({"ema": 1.5}, "from 0 to 1"),
        ({"ema": 0.5, "weights": [1] * 4}, "not both"),
        ({"weights": [1, 2]}, "4 checkpoints to average but 2"),
        ({"weights": [1, -1, 0, 0]}, "sum to zero"),
    ],
)
def test_bad_options(options, message, run):
    with pytest.raises(ValueError, match=message):
        cf.average(run, **options)


def test_weights_for_a_list_in_an_order_of_its_own_are_ambiguous(run):
    with pytest.raises(ValueError, match="oldest first"):
        cf.average([run / "checkpoint-8", run / "checkpoint-4"], weights=[1, 0])


def test_an_ema_of_bf16_checkpoints_is_one_wide_sum():
    states = [{"w": (1 + k * 2e-3 + 1e-3 * state(k)["a.bias"]).bfloat16()} for k in range(200)]
    running = states[0]["w"].double()
    for later in states[1:]:
        running = 0.999 * running + 0.001 * later["w"].double()
    result = cf.average(states, ema=0.999).state_dict()["w"]
    assert (result.double() - running).abs().max() <= 2**-8 * 1.01
    assert (result != states[0]["w"]).all()


def test_a_nan_names_the_checkpoint_that_diverged(run, tmp_path):
    for step in (12, 100):
        save(run / f"checkpoint-{step}" / "model.safetensors", {"w": torch.tensor(torch.nan)})
    assert "checkpoint-12 holds NaN" in cli("average", run, "-o", tmp_path / "out", ok=False).stderr
    assert not (tmp_path / "out").exists()


def test_real_lightning_checkpoints(tmp_path):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

        def training_step(self, batch):
            self.log("gap", abs(self.current_epoch - 4.2), on_epoch=True, on_step=False)
            return self.net(batch).exp().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, monitor="gap", save_top_k=-1, save_last=True
    )
    trainer = lightning.Trainer(
        max_epochs=12, callbacks=[saver], logger=False, enable_progress_bar=False, accelerator="cpu"
    )
    trainer.fit(
        Regression(argparse.Namespace(path=tmp_path)),
        torch.utils.data.DataLoader(torch.randn(4, 2), 4),
    )
    with pytest.warns(cf.CheckpointWarning, match=r"last\.ckpt is the same step as .*step=12"):
        result = cf.average(list(tmp_path.glob("*.ckpt")), last=3).state_dict()
    newest = [
        torch.load(tmp_path / f"epoch={k}-step={k + 1}.ckpt", weights_only=False)["state_dict"]
        for k in (9, 10, 11)
    ]
    assert_within_contract(result, newest, [1 / 3] * 3)
    assert result["net.1.num_batches_tracked"] == 12
    with pytest.warns(cf.CheckpointWarning, match="same step"):
        (best := cf.average(tmp_path, best=2)).save(tmp_path / "out.ckpt")
    assert best.recipe["inputs"] == ["epoch=4-step=5.ckpt", "epoch=5-step=6.ckpt"]
    loaded = Regression.load_from_checkpoint(tmp_path / "out.ckpt", weights_only=False)
    assert_identical(loaded.state_dict(), best.state_dict())
    assert loaded.hparams.options.path == tmp_path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["{epoch}", "best-{epoch}", "{epoch}-{avg_loss:.2f}", "{epoch}-{a/b}"]
)
@pytest.mark.parametrize("every", [0, 1, 3])
def test_lightnings_best_beside_its_other_checkpoints(name, every, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Counter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            loss = [0.9, 0.3, 0.5, 0.2, 0.7, 0.8][self.current_epoch]
            self.log_dict({"avg_loss": loss, "a/b": 1.0}, on_epoch=True, on_step=False)
            return -self.w.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    savers = [ModelCheckpoint(tmp_path, name, "avg_loss", save_top_k=3, save_last=True)]
    if every and "/" not in name:
        savers.append(ModelCheckpoint(tmp_path, every_n_epochs=every, save_top_k=-1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=6, callbacks=savers, accelerator="cpu", **quiet)
    trainer.fit(Counter(), torch.utils.data.DataLoader([0.0]))
    assert value(cf.average(tmp_path, best=2)) == (2 + 4) / 2
    kept = {torch.load(path)["state_dict"]["w"].item() for path in tmp_path.rglob("*.ckpt")}
    assert value(cf.average(tmp_path)) == pytest.approx(np.mean([*kept]))


FEW_DESCRIPTORS = """
import resource, sys, torch, ckpt_fast as cf
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
print(cf.average(sys.argv[1], key="ema").state_dict()["w"].item())
"""


def test_hundreds_of_torch_checkpoints(tmp_path):
    for step in range(256):
        torch.save(
            {"model": state(0), "ema": {"w": torch.tensor([float(step)])}},
            tmp_path / f"step{step}.pt",
        )
    assert python(FEW_DESCRIPTORS, tmp_path).stdout == "127.5\n"


def test_other_names_for_a_step(tmp_path):
    for epoch in (1, 2, 3, 10):
        torch.save({"w": torch.tensor([float(epoch)])}, tmp_path / f"epoch_{epoch}.pt")
    (tmp_path / "best.pt").symlink_to("epoch_10.pt")
    (tmp_path / "model_best.pt").write_bytes((tmp_path / "epoch_2.pt").read_bytes())
    with pytest.warns(cf.CheckpointWarning, match="same step|a copy of the best"):
        assert (value(cf.average(tmp_path, last=2)), value(cf.average(tmp_path))) == (6.5, 4)
    torch.save({"w": torch.zeros(1)}, tmp_path / "pretrained.pt")
    with pytest.warns(cf.CheckpointWarning), pytest.raises(ValueError, match="cannot tell when"):
        cf.average(tmp_path, last=2)


def write_steps(folder, names):
    """Each holds its place in the list. A name may come with what its file records."""
    for number, entry in enumerate(names):
        name, record = entry if isinstance(entry, tuple) else (entry, {})
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        weights = {"w": torch.tensor([float(number)])}
        if name.endswith(".safetensors"):
            save(path, weights, {key: str(own) for key, own in record.items()})
        else:
            torch.save({"model": weights, **record}, path)


# Each has three steps in order, and then what is to be left out.
RUNS = {
    "a metric first": ["loss=0.9-epoch=8.ckpt", "loss=0.1-epoch=9.ckpt", "loss=0.5-epoch=10.ckpt"],
    "a bare metric": ["net_0.91_8.pt", "net_0.5_9.pt", "net_0.7_10.pt"],
    "fixed numbers": ["resnet50_9_v2.pt", "resnet50_10_v2.pt", "resnet50_11_v2.pt"],
    "dates": ["run_2026-12-31_23-59.pt", "run_2027-01-01_00-10.pt", "run_2027-01-01_08-00.pt"],
    "records over names": [
        ("c.pt", {"iter": 1}),
        ("b-step9.pt", {"iter": 2}),
        ("a-step1.pt", {"iter": 3}),
    ],
    "steps within epochs": ["e1_s90.pth", "e2_s10.pth", "e2_s20.pth"],
    "NeMo": [
        *(
            f"checkpoints/gpt--val_loss={9 - k}.10-step={k}-consumed_samples={k}.0.ckpt"
            for k in range(3)
        )
    ],
    "timm": [
        *((f"checkpoint-{k}.pth.tar", {"epoch": k}) for k in (9, 10)),
        ("last.pth.tar", {"epoch": 12}),
        ("model_best.pth.tar", {"epoch": 3}),
    ],
    "a stale last": [
        *((f"step={k}.ckpt", {"global_step": k}) for k in (5, 6, 7)),
        ("last.ckpt", {"global_step": 2}),
    ],
    "accelerate": [f"checkpoints/checkpoint_{k}/model.safetensors" for k in (9, 10, 11)],
    "diffusers": [
        f"checkpoint-{k}/unet/diffusion_pytorch_model.safetensors" for k in (500, 1000, 1500)
    ],
    "kohya": [
        (f"style{n}.safetensors", {"ss_epoch": k})
        for k, n in enumerate(["-000001", "-step00000150", ""])
    ],
    "ESPnet": ["9epoch.pth", "10epoch.pth", "11epoch.pth", "valid.acc.ave_3best.pth"],
    "icefall": [
        (n, {"batch_idx_train": k})
        for k, n in enumerate(["epoch-2.pt", "checkpoint-8000.pt", "epoch-3.pt"])
    ],
    "ultralytics": [
        *((f"weights/epoch{k}.pt", {"epoch": k}) for k in (0, 5)),
        ("weights/last.pt", {"epoch": -1}),
        "weights/best.pt",
    ],
    "a word of the run's": ["swa_1.pt", "swa_2.pt", "swa_10.pt"],
}


@pytest.mark.filterwarnings("ignore:.*is left out")
@pytest.mark.parametrize("name", RUNS)
def test_the_steps_of_a_run(name, tmp_path):
    write_steps(tmp_path, RUNS[name])
    assert value(cf.average(tmp_path, weights=[1, 10, 100])) == pytest.approx(210 / 111)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model_1.pt", "ema_1.pt"], "several series.*record no step"),
        (
            [(f"{n}_{k}.pt", {"step": k}) for n in ("model", "ema") for k in (1, 2)],
            "differ at the same step",
        ),
        (["net_1_9.pt", "net_2_8.pt"], "cannot tell the order"),
        (
            [
                "lightning_logs/version_0/checkpoints/1.pt",
                "lightning_logs/version_1/checkpoints/2.pt",
            ],
            "several runs",
        ),
    ],
)
def test_an_order_that_cannot_be_told(names, message, tmp_path):
    write_steps(tmp_path, names)
    with pytest.raises(cf.CheckpointError, match=message):
        cf.average(tmp_path, last=1)


@pytest.mark.parametrize(
    "names",
    [
        ["z/checkpoint-1/model.safetensors", "a/checkpoint-2/model.safetensors"],
        ["seed2/final.pt", "seed1/final.pt"],
        ["acc=0.9.pt", "acc=0.8.pt"],
        ["b/best.pt", "a/best.pt"],
        ["step_9/net.pt", "step_10/net.pt"],
    ],
)
def test_a_list_is_not_reordered_by_folders_or_metrics(names, tmp_path):
    write_steps(tmp_path, names)
    assert value(cf.average([tmp_path / name for name in names], last=1)) == 1


def test_the_best_by_a_trainers_metric(run, tmp_path):
    with pytest.warns(cf.CheckpointWarning, match="passed over 1 checkpoint with no eval_"):
        assert value(cf.average(run, best=2, weights=[1, 0])) == 4
    shutil.rmtree(run / "checkpoint-100")
    assert value(cf.average(run, best=2, metric="eval_loss")) == 10
    assert value(cf.average(run, best=1, metric="min:eval_score")) == 8
    with pytest.raises(ValueError, match="which way 'eval_score' is better"):
        cf.average(run, best=1, metric="eval_score")
    said = cli("average", run, "--best", 2, "-o", tmp_path / "out").stderr
    assert f"with the highest eval_score:\n  {run}/checkpoint-4\n  {run}/checkpoint-12\n" in said


@pytest.mark.parametrize("has_arguments", [False, True])
def test_a_trainers_metric_that_its_best_value_does_not_single_out(has_arguments, run):
    wer, other = (
        {0: 0.1, 4: 0.5, 8: 0.2, 12: 0.9, 100: 0.3},
        {4: 0.2, 8: 0.2 if has_arguments else 1},
    )
    log = [{"step": k, "eval_a": other.get(k, 0), "eval_b": own} for k, own in wer.items()]
    arguments = argparse.Namespace(metric_for_best_model="b", greater_is_better=False)
    for step in (4, 8, 12, 100):
        progress = {
            "global_step": step,
            "best_metric": 0.2,
            "best_global_step": 8,
            "log_history": log,
        }
        (run / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps(progress))
        if has_arguments:
            torch.save(arguments, run / f"checkpoint-{step}/training_args.bin")
    assert value(cf.average(run, best=2)) == 54


def test_what_else_lies_in_a_runs_directory(run):
    (run / "config.json").write_text("{}")
    cf.average(run, last=1).save(run / "top1")
    for given in run, f"{run}/*":
        with pytest.warns(cf.CheckpointWarning, match="top1 is an earlier result"):
            assert value(cf.average(given, last=2)) == 56


@pytest.mark.filterwarnings("ignore::ckpt_fast.CheckpointWarning")
@pytest.mark.parametrize(
    "names",
    [
        [f"epoch={k}-val_loss={loss}.ckpt" for k, loss in enumerate([0.3, 0.1, 0.2])],
        [
            (f"{k}.pt", {"val_acc": torch.tensor(v), "loss": -k})
            for k, v in enumerate([0.3, 0.9, 0.2])
        ],
        [
            (f"{k}.pt", {"metric": v, "args": argparse.Namespace(eval_metric="top1")})
            for k, v in enumerate([3, 9, 2])
        ],
        [
            "0epoch.pth",
            "1epoch.pth",
            (
                "checkpoint.pth",
                {"reporter": {"stats": {k: {"valid": {"acc": np.float64(k)}} for k in (0, 1)}}},
            ),
        ],
    ],
    ids=["names", "entries", "timm", "ESPnet"],
)
def test_the_best_by_what_else_is_recorded(names, tmp_path):
    write_steps(tmp_path, names)
    assert value(cf.average(tmp_path, best=1)) == 1


def test_a_directory_must_hold_numbered_checkpoints(run):
    save_model(run / "tmp-checkpoint-200", {"w": torch.tensor(200.0)})
    assert value(cf.average(run, last=1)) == 100
    with pytest.raises(FileNotFoundError, match="no numbered checkpoints"):
        cf.average(run / "checkpoint-4")
