import logging

import pytest
import torch

import ckpt_fast as cf
from tests.helpers import assert_within_contract, cli, load, python, save, save_model, state


@pytest.fixture
def run(tmp_path):
    """A Trainer's output directory, whose checkpoints hold their step."""
    for step in (4, 8, 12, 100):
        folder = save_model(
            tmp_path / "run" / f"checkpoint-{step}",
            {"w": torch.tensor(float(step))},
            config={"a": 1},
        )
        for name in ("training_args.bin", "optimizer.pt", "rng_state.pth", "trainer_state.json"):
            (folder / name).write_bytes(b"never read")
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
    import argparse

    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

        def training_step(self, batch):
            return self.net(batch).exp().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, save_last=True)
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
    with pytest.warns(cf.CheckpointWarning, match="same step"):
        assert (value(cf.average(tmp_path, last=2)), value(cf.average(tmp_path))) == (6.5, 4)
    torch.save({"w": torch.zeros(1)}, tmp_path / "model_best.pt")
    with pytest.warns(cf.CheckpointWarning), pytest.raises(ValueError, match="cannot tell when"):
        cf.average(tmp_path, last=2)


def test_a_directory_must_hold_numbered_checkpoints(run):
    save_model(run / "tmp-checkpoint-200", {"w": torch.tensor(200.0)})
    assert value(cf.average(run, last=1)) == 100
    with pytest.raises(FileNotFoundError, match="no numbered checkpoints"):
        cf.average(run / "checkpoint-4")
