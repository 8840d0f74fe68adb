"""New tensors, existing tensors, and use from threads and forks."""

import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ckpt_fast as cf
from ckpt_fast import _cpu
from tests.helpers import assert_identical, assert_within_contract, python, save_all, state

BIG = {"big": (600, 1000), "other": (600, 1000), "small": (5,)}


def network(seed, tied=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 8), nn.Linear(8, 8))
    if tied:
        model[3].weight = model[2].weight
    return model


def test_results_own_their_memory():
    source = state(0, shapes=BIG)
    result = cf.blend([source]).state_dict()
    result["big"].zero_()
    assert source["big"].any()
    torch.save(result["small"], saved := io.BytesIO())
    assert len(saved.getvalue()) < 5000
    assert result["other"].untyped_storage().nbytes() == 2_400_000


def test_freed_buffers_are_reused_and_live_ones_are_not():
    cf.release_memory()
    row = cf.blend([state(0, shapes=BIG)]).state_dict()["big"][3]
    assert _cpu.Block.pooled_bytes() == 2_400_000
    later = cf.blend([state(1, shapes=BIG)]).state_dict()
    assert _cpu.Block.pooled_bytes() == 0
    assert torch.equal(row, state(0, shapes=BIG)["big"][3])
    del later
    cf.release_memory()
    assert _cpu.Block.pooled_bytes() == 0


@pytest.mark.parametrize("memory", ["12MB", "400MB"])
def test_strided_inputs(memory, tmp_path, device):
    base = state(0, shapes={"x": (2, 700, 900)})["x"]
    views = {
        "t": base[0].T,
        "step": base[:, ::2, 1::3],
        "wide": base[0, :1].expand(50, 900),
        "flat": base.view(-1)[::2],
    }
    states = [views, {name: torch.ones(view.shape) for name, view in views.items()}]
    assert_within_contract(cf.blend(states).state_dict(device=device), states, [0.5, 0.5])
    cf.blend(states).save(tmp_path / "out", memory=memory, device=device)
    assert_within_contract(dict(cf.Checkpoint(tmp_path / "out")), states, [0.5, 0.5])


def test_into_a_module_keeps_its_objects_dtypes_and_layout(device):
    a, b = network(0), network(1)
    target = network(2).to(device, torch.bfloat16, memory_format=torch.channels_last)
    weight, version = target[0].weight, target[0].weight._version
    cf.blend([a, b], [0.3, 0.7]).into(target)
    assert target[0].weight is weight
    assert weight.requires_grad
    assert weight._version > version
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert_identical(target.state_dict(), cf.blend([a, b], [0.3, 0.7]).state_dict("bf16"))


def test_into_a_large_transposed_tensor(device):
    source = state(0, shapes={"x": (3001, 3003)})
    target = {"x": torch.zeros(3003, 3001, device=device).T}
    cf.blend([source]).into(target)
    assert_identical(target, source)


def test_into_one_of_the_inputs(device):
    a, b = network(0, tied=True).to(device), network(1, tied=True).to(device)
    expected = cf.blend([a, b]).state_dict()
    assert expected["2.weight"] is expected["3.weight"]
    cf.blend([a, b]).into(a)
    assert_identical(a.state_dict(), expected)


def test_into_memory_that_other_tensors_are_read_from(device):
    x, y = torch.arange(900.0, device=device).view(30, 30), torch.ones(30, 30, device=device)
    expected = {"x": y.clone(), "y": x.T.clone()}
    cf.blend([{"x": y, "y": x.T}]).into({"x": x, "y": y})
    assert_identical({"x": x, "y": y}, expected)


def test_a_tied_target_takes_equal_tensors_only():
    target, copies = (
        network(2, tied=True),
        {k: v.clone() for k, v in network(0, tied=True).state_dict().items()},
    )
    cf.blend([copies]).into(target)
    assert_identical(target.state_dict(), copies)
    with pytest.raises(cf.MismatchError, match=r"3\.weight differs from 2\.weight"):
        cf.blend([network(1)]).into(target)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"extra": torch.ones(1)}, "extra has no place"),
        ({"2.bias": torch.ones(1)}, r"2\.bias is \[1\], but \[8\]"),
        ({"1.num_batches_tracked": torch.tensor(1.0)}, "only floats are cast"),
    ],
)
def test_a_target_that_does_not_fit_is_left_alone(bad, message):
    target = network(2)
    with pytest.raises(cf.MismatchError, match=message):
        cf.blend([{**network(0).state_dict(), **bad}]).into(target)
    assert_identical(target.state_dict(), network(2).state_dict())


def test_unequal_integers_are_found_before_the_target_is_written():
    states = [{"w": torch.ones(3), "q": torch.tensor([1, k])} for k in range(2)]
    target = {"w": torch.zeros(3), "q": torch.tensor([7, 7])}
    with pytest.raises(cf.MismatchError):
        cf.blend(states).into(target)
    assert (target["w"].tolist(), target["q"].tolist()) == ([0, 0, 0], [7, 7])


def test_a_failed_into_says_that_it_wrote(device):
    with pytest.raises(cf.NonFiniteError, match="partly overwritten"):
        cf.blend([{"w": torch.tensor([1e6])}]).into({"w": torch.zeros(1, device=device).half()})


def test_tensors_with_no_data_are_refused():
    with pytest.raises(ValueError, match="meta device"):
        cf.blend([network(0)]).into(network(0).to("meta"))


def test_one_error_lists_every_mismatch(tmp_path):
    a = {"same": torch.ones(2), "only_a": torch.ones(1), "shape": torch.ones(2)}
    b = {"same": torch.ones(2), "only_b": torch.ones(2, 768), "shape": torch.ones(1)}
    with pytest.raises(cf.MismatchError) as caught:
        cf.blend(save_all(tmp_path, [a, b]))
    for part in (
        "only_a [1]",
        "only_b [2, 768]",
        "shape  float32 [2] against float32 [1]",
        "--like",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: cf.blend([s, s], [1]), "2 checkpoints but 1 weights"),
        (lambda s: cf.blend([s], [float("nan")]), "NaN"),
        (lambda s: cf.blend([]), "from 1 to 1,024"),
        (lambda s: cf.blend([s] * 1025), "from 1 to 1,024"),
        (lambda s: cf.blend("a.safetensors"), "as a list"),
        (lambda s: cf.blend([s]).state_dict("bf61"), "Did you mean 'bf16'"),
        (lambda s: cf.blend([s]).state_dict(torch.int8), "cannot cast to int8"),
        (lambda s: cf.blend([s]).state_dict(device="gpu"), "not a device"),
        (lambda s: cf.blend([s]).save("x", max_shard_size="big"), "not a size"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(cf.ArgumentError, match=message):
        call(state(0))


def blend_and_compare(paths, weights, expected):
    actual = cf.blend(paths, weights).state_dict()
    assert all((actual[name].numpy() == expected[name].numpy()).all() for name in expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_fork(tmp_path):
    paths = save_all(tmp_path, [state(k, shapes=BIG) for k in range(2)])
    arguments = paths, [0.3, 0.7], cf.blend(paths, [0.3, 0.7]).state_dict()
    child = multiprocessing.get_context("fork").Process(
        target=blend_and_compare, args=arguments, daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_from_several_threads(tmp_path):
    paths = save_all(tmp_path, [state(k, shapes=BIG) for k in range(2)])
    cases = [([w, 1 - w], cf.blend(paths, [w, 1 - w]).state_dict()) for w in (0.1, 0.4, 0.8)]
    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(lambda case: blend_and_compare(paths, *case), cases * 15))) == 45


FEW_DESCRIPTORS = """
import resource, sys, ckpt_fast as cf
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
cf.blend(sys.argv[3:], io=sys.argv[1]).save(sys.argv[2])
"""


@pytest.mark.parametrize("mode", ["mmap", "pread"])
def test_many_inputs_need_few_descriptors(mode, tmp_path):
    paths = save_all(tmp_path, [{"w": torch.full((9,), float(k))} for k in range(256)])
    assert python(FEW_DESCRIPTORS, mode, tmp_path / "out", *paths).stderr == ""
    assert cf.Checkpoint(tmp_path / "out")["w"].tolist() == [127.5] * 9
