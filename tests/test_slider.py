import collections
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ckpt_fast as cf
from ckpt_fast import _cpu
from tests.helpers import assert_identical, save, save_all, state
from tests.test_memory_sinks import network


def weights_of(model):
    """The model's weights once all queued work is done, as copies."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def move(slider, t):
    slider.set(t)
    slider.check()


@pytest.fixture
def curve(tmp_path):
    states = [weights_of(network(k, tied=True)) for k in range(4)]
    for k, tensors in enumerate(states):
        tensors["1.num_batches_tracked"] += k
    return cf.Curve(save_all(tmp_path, states), order=3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_writes_the_curve_into_the_models_own_tensors(curve, layout, device):
    model = network(9, tied=True).to(device, torch.bfloat16, memory_format=layout)
    model[0].bias.requires_grad_(False)
    before = [(p, p.data_ptr(), p.requires_grad, p.stride()) for p in model.parameters()]
    slider = curve.bind(model)
    for t in (0.2, 1 / 3, 0.9):
        move(slider, t)
        assert_identical(weights_of(model), curve(t).state_dict("bf16", route="cpu"))
    for (old, *facts), new in zip(before, model.parameters(), strict=True):
        assert new is old
        assert [new.data_ptr(), new.requires_grad, new.stride()] == facts
    assert model[3].weight is model[2].weight


def test_autograd_notices_a_move(curve):
    model = network(9)
    slider, loss = curve.bind(model), model[2:](torch.ones(8)).sum()
    slider.set(0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_target_may_be_an_anchor_and_nothing_drifts(device):
    model, other = network(0).to(device).half(), network(1).to(device)
    start, expected = weights_of(model), cf.blend([model, other], [0.75, 0.25]).state_dict("fp16")
    slider, draws = cf.Curve([model, other]).bind(model), random.Random(0)
    for _ in range(1000):
        slider.set(draws.random())
    move(slider, 0.25)
    assert_identical(weights_of(model), expected)
    move(slider, 0)
    assert_identical(weights_of(model), start)


def test_anchors_may_cover_part_of_the_model_but_not_more(device):
    model = network(0).to(device)
    anchors = [{"2.bias": torch.full((8,), float(k))} for k in range(2)]
    move(cf.Curve(anchors).bind(model), 0.25)
    assert_identical(
        weights_of(model), {**weights_of(network(0)), "2.bias": torch.full((8,), 0.25)}
    )
    with pytest.raises(cf.MismatchError, match="stray has no place"):
        cf.Curve([{**anchor, "stray": torch.ones(1)} for anchor in anchors]).bind(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.load_state_dict(network(5).state_dict(), assign=True),
        lambda model: model.__setitem__(2, torch.nn.Linear(8, 8)),
    ],
)
def test_it_follows_a_model_that_changes(change, curve):
    model = network(9)
    slider = curve.bind(model)
    slider.set(0.1)
    change(model)
    slider.set(0.6)
    assert_identical(weights_of(model), curve(0.6).state_dict(model[0].weight.dtype))


def test_a_model_that_loses_its_memory_or_its_owner(curve):
    model = network(9)
    slider, bias = curve.bind(model), model[2].bias
    model[0].weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no data"):
        slider.set(0.5)
    slider = curve.bind(model := network(9))
    bias = model[2].bias
    del model
    gc.collect()
    slider.set(0.5)
    assert torch.equal(bias, curve(0.5).state_dict()["2.bias"])


def test_leaving_the_block_restores_the_weights(curve, device):
    model = network(9, tied=True).to(device)
    with pytest.raises(ZeroDivisionError), curve.bind(model) as slider:  # noqa: PT012
        move(slider, 0.5)
        assert not torch.equal(model[0].bias.cpu(), network(9)[0].bias)
        raise ZeroDivisionError
    assert_identical(weights_of(model), weights_of(network(9, tied=True)))


def test_a_failed_move_goes_back():
    target = {"a": torch.ones(3).half(), "w": torch.ones(3).half()}
    slider = cf.Curve(
        [{"a": torch.full((3,), k * 8.0), "w": torch.full((3,), k * 1e5)} for k in (0, 1)]
    ).bind(target)
    with pytest.raises(cf.NonFiniteError, match="unchanged"):
        slider.set(1)
    assert target["a"].tolist() == [1, 1, 1]
    slider.set(0.25)
    with pytest.raises(cf.NonFiniteError, match=r"back at t = 0\.25"):
        slider.set(0.9)
    with pytest.raises(ValueError, match="outside the anchors"):
        slider.set(1.1)
    assert (target["a"].tolist(), slider.t) == ([2, 2, 2], 0.25)


def test_a_changed_anchor_file_is_noticed(curve, tmp_path, device):
    slider = curve.bind(network(9).to(device))
    save(tmp_path / "1.safetensors", state(0))
    with pytest.raises(cf.ChangedError):
        slider.set(0.5)


def test_targets_with_gaps_and_tensors_kept_from_like(device):
    anchors = [state(k, shapes={"x": (6, 5)}) for k in range(2)]
    like = {**anchors[0], "own": torch.ones(2, 3), "ids": torch.arange(6).view(2, 3)}
    with pytest.warns(cf.CheckpointWarning, match="kept 2 tensors"):
        curve = cf.Curve(anchors, like=like)
    for x in (torch.zeros(6, 10, device=device)[:, ::2], torch.zeros(5, 6, device=device).T):
        target = {
            "x": x,
            "own": torch.zeros(3, 2, device=device).T,
            "ids": torch.zeros(3, 2, device=device).long().T,
        }
        move(curve.bind(target), 0.4)
        assert_identical(target, curve(0.4).state_dict())


def test_a_step_ignores_edits_to_the_anchors_after_binding(device):
    """Wherever an anchor lies, and however it is changed; and also once the target has moved."""
    a, b = (
        {"w": torch.full((100_000,), k), "v": torch.full((3,), k, device=device)}
        for k in (0.0, 1.0)
    )
    target = {name: torch.zeros_like(tensor, device=device) for name, tensor in a.items()}
    slider = cf.Curve([a, b]).bind(target)
    b["w"].data.add_(4)
    b["v"].add_(4)
    a["w"].untyped_storage().resize_(0)
    move(slider, 0.5)
    assert [tensor.unique().tolist() for tensor in target.values()] == [[0.5], [0.5]]
    target["w"] = torch.zeros(100_000, dtype=torch.float16)
    move(slider, 0.25)
    assert [tensor.unique().tolist() for tensor in target.values()] == [[0.25], [0.25]]


def test_an_anchor_whose_memory_has_gone_cannot_be_bound():
    a, b, target = ({"w": torch.full((100_000,), float(k))} for k in range(3))
    curve = cf.Curve([a, b])
    a["w"].untyped_storage().resize_(0)
    with pytest.raises(cf.ChangedError, match="freed"):
        curve.bind(target)


@pytest.mark.parametrize("dlpack", [True, False])
def test_the_watch_sees_a_tensor_replaced_or_moved(dlpack):
    """Older torch releases have no C interface to DLPack, and are asked for `data_ptr`."""
    kind = torch.Tensor if dlpack else type("Old", (), {"data_ptr": torch.Tensor.data_ptr})
    for holder in ({}, collections.OrderedDict()):
        changes = (
            lambda held: held.update(w=held["w"].detach()),
            lambda held: held.clear(),
            lambda held: setattr(held["w"], "data", torch.zeros(3, 3)),
        )
        for change in changes:
            holder["w"] = torch.nn.Parameter(old := torch.zeros(3, 3))
            watch = _cpu.Watch([holder], [{"w"}], [holder["w"]], kind)
            old.add_(1)
            assert not watch.changed()
            change(holder)
            assert watch.changed()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("write", ["slider", "into"])
def test_a_curve_keeps_an_anchor_that_it_overwrites(write, tied, device):
    model, other = network(0, tied).to(device), network(1, tied)
    curve = cf.Curve([model, other])
    middle, expected = curve(0.5), cf.blend([model, other]).state_dict()
    move(curve.bind(model), 0.5) if write == "slider" else curve(0.5).into(model)
    for result in (weights_of(model), middle.state_dict(), curve(0.5).state_dict()):
        assert_identical(result, expected)
    move(curve.bind(model), 0)
    assert_identical(weights_of(model), weights_of(network(0, tied)))


def test_a_blend_into_its_own_input_goes_on_from_the_result():
    average, model = {"w": torch.zeros(3)}, {"w": torch.full((3,), 8.0)}
    step = cf.blend([average, model])
    step.into(average)
    step.into(average)
    assert average["w"].tolist() == [6, 6, 6]


def test_new_weights_take_effect_inside_autocast():
    layer, seen = torch.nn.Linear(1, 1, bias=False), []
    states = [{"weight": torch.full((1, 1), float(k))} for k in range(5)]
    slider = cf.Curve(states[:2]).bind(layer)
    with torch.no_grad(), torch.autocast("cpu"):
        for write in (
            lambda: slider.set(0),
            lambda: slider.set(1),
            lambda: cf.blend([states[2]]).into(layer),
            lambda: cf.set_state(layer, states[3]),
        ):
            write()
            seen.append(layer(torch.ones(1)).item())
        with cf.swap_state(layer, states[4]):
            seen.append(layer(torch.ones(1)).item())
        seen.append(layer(torch.ones(1)).item())
    assert seen == [0, 1, 2, 3, 4, 3]


def test_two_threads_leave_one_point():
    a, b, target = ({f"t{i}": torch.full((50_000,), k) for i in range(40)} for k in (0.0, 1.0, 9.0))
    slider = cf.Curve([a, b]).bind(target)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(40):
            list(pool.map(slider.set, (0.25, 0.75)))
            assert {x for tensor in target.values() for x in tensor[::9999].tolist()} == {slider.t}


def test_steps_on_two_streams_keep_their_order(lazy_gpu):
    a, b, target = ({"w": torch.full((9,), k)} for k in (0.0, 1.0, 9.0))
    slider = cf.Curve([a, b]).bind(target)
    slider.set(0.25)
    lazy_gpu.current = lazy_gpu.new_stream()
    slider.set(0.75)
    lazy_gpu.current.synchronize()
    assert (lazy_gpu.idle, target["w"][0]) == (True, 0.75)
