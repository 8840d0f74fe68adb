"""Adapters under kohya's, ComfyUI's and diffusers' names, on both layouts, against diffusers."""

import copy
import re
import sys

import pytest
import torch

import ckpt_fast as cf
from tests import tiny_diffusion as tiny
from tests.helpers import assert_identical, cli, load, save, state
from tests.test_lora import assert_near
from tests.tiny_diffusion import IN_A_FILE, in_ldm, pipeline, single_file, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::FutureWarning")


def factors(shapes, naming, alpha=True):
    """A LoRA with some ranks and alphas. `naming` gives each module's name, or None to pass it over."""
    sides, alphas = {}, {}
    for number, (name, shape) in enumerate(shapes.items()):
        if name.endswith(".weight") and len(shape) > 1 and (module := naming(name[:-7])):
            rank = 2 + number % 3 * alpha
            down, up = ("lora_down", "lora_up") if alpha else ("lora_A", "lora_B")
            sides[f"{module}.{down}.weight"] = (rank, *shape[1:])
            sides[f"{module}.{up}.weight"] = (shape[0], rank, *[1] * (len(shape) - 2))
            alphas[f"{module}.alpha"] = torch.tensor(1.0 + number % 5)
    return state(1, shapes=sides) | (alphas if alpha else {})


def shapes_of(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def kohya(path):
    return path.replace(".", "_")


def deltas_of(adapter):
    """Of each module of `factors`, by plain torch."""
    found = {}
    for name, down in adapter.items():
        if (module := re.sub(r"\.lora_(down|A)\.weight", "", name)) != name:
            up = adapter[name.replace("lora_down", "lora_up").replace("lora_A", "lora_B")]
            scale = adapter.get(f"{module}.alpha", len(down)) / len(down)
            found[module] = (scale * up.flatten(1) @ down.flatten(1)).view(len(up), *down.shape[1:])
    return found


def by_folder(blend):
    return {
        k.replace("/text_model.", "/"): v for k, v in blend.state_dict().items() if "vae/" not in k
    }


@pytest.fixture(scope="module", params=[False, True], ids=["SD 1.5", "SDXL"])
def sd(request, tmp_path_factory):
    """Whether it is SDXL; a pipeline; and its directory and single file."""
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    root, pipe = tmp_path_factory.mktemp("sd"), pipeline(request.param)
    pipe.save_pretrained(root / "folder")
    file = single_file(weights_of(pipe))
    assert_identical(convert_ldm_unet_checkpoint(file, pipe.unet.config), pipe.unet.state_dict())
    return request.param, pipe, root / "folder", save(root / "file.safetensors", file)


def sd_naming(style, xl, modules):
    def naming(whole):
        folder, path = whole.split("/")
        if not re.search(modules, path):
            return None
        if folder != "unet":
            path = path if "projection" in path else f"text_model.{path}"
        elif style == "ComfyUI" or (style == "kohya" and xl):
            path = in_ldm(path, xl)
        words = {
            "kohya": ["lora_unet_", "lora_te1_" if xl else "lora_te_", "lora_te2_"],
            "ComfyUI": [
                "diffusion_model.",
                *(f"text_encoders.clip_{x}.transformer." for x in "lg"),
            ],
            "diffusers": ["unet.", "text_encoder.", "text_encoder_2."],
        }[style]
        word = words[["unet", "text_encoder", "text_encoder_2"].index(folder)]
        return word + (kohya(path) if style == "kohya" else path)

    return naming


@pytest.mark.parametrize("style", ["kohya", "diffusers"])
def test_a_bake_onto_either_layout_is_fuse_lora(style, sd):
    xl, pipe, folder, file = sd
    naming = sd_naming(style, xl, r"attentions|resnets|downsamplers|encoder\.layers")
    adapter = factors(shapes_of(weights_of(pipe)), naming, alpha=style == "kohya")
    # diffusers gives all of a kohya file's modules of one rank one alpha.
    adapter |= {name: torch.tensor(3.0) for name in adapter if name.endswith("alpha")}
    (fused := copy.deepcopy(pipe)).load_lora_weights(dict(adapter))
    fused.fuse_lora(lora_scale=0.7)
    expected = weights_of(fused)
    assert_near(by_folder(cf.lora(folder, adapter, 0.7)), expected, 1e-5)
    assert_near(cf.lora(file, adapter, 0.7).state_dict(), single_file(expected), 1e-5)


@pytest.mark.parametrize("style", ["kohya", "ComfyUI", "diffusers"])
def test_every_tensor_finds_its_place(style, sd):
    """Factors for the matrices, less some of each fused one; and differences for the rest."""
    xl, pipe, folder, file = sd
    naming, base = (
        sd_naming(style, xl, r"^(?!.*(1\.self_attn\.k_proj|embeddings))"),
        weights_of(pipe),
    )
    adapter, expected = factors(shapes_of(base), naming), dict(base)
    deltas = deltas_of(adapter)
    for name, tensor in base.items():
        module, _, leaf = name.rpartition(".")
        if naming(module) and tensor.ndim == 1:
            adapter[naming(module) + (".diff_b" if leaf == "bias" else ".diff")] = tensor.half() + 1
            expected[name] = tensor + (tensor.half() + 1)
        elif naming(module):
            expected[name] = tensor + deltas[naming(module)]
    assert_near(by_folder(cf.lora(folder, adapter)), expected, 1e-5)
    assert_near(cf.lora(file, adapter).state_dict(), single_file(expected), 1e-5)


def test_a_pipeline_slides_by_component_and_block(sd, tmp_path, device):
    xl, pipe, folder, _ = sd
    base, naming = weights_of(pipe), sd_naming("kohya", xl, r"attentions|encoder\.layers")
    deltas = deltas_of(adapter := factors(shapes_of(base), naming))
    pipe = copy.deepcopy(pipe).to(device)
    (baked := cf.lora(pipe, adapter)).save(tmp_path / "out", device=device)
    slider = baked.bind(pipe)
    slider.set(5)
    slider.set({"text_encoder": 0.5, "up_blocks.1": 0, "*": 1})
    expected = {
        name: tensor + strength * deltas.get(name.endswith("weight") and naming(name[:-7]), 0)
        for name, tensor in base.items()
        for strength in [0.5 if "text_encoder" in name else "up_blocks.1" not in name]
    }
    assert_near(weights_of(pipe), expected, 1e-5)
    cf.lora(folder, adapter).bind(pipe).set(1)
    absent = {name: None for name, own in pipe.components.items() if own is None}
    assert_identical(
        weights_of(type(pipe).from_pretrained(tmp_path / "out", **absent)), weights_of(pipe)
    )


def test_a_component_that_the_base_lacks_can_be_left_out(sd, tmp_path):
    xl, pipe, folder, _ = sd
    adapter = factors(shapes_of(weights_of(pipe)), sd_naming("kohya", xl, "to_q|q_proj"))
    with pytest.raises(cf.MismatchError, match="--only denoiser"):
        cf.lora(folder / "unet", adapter)
    with pytest.raises(cf.ArgumentError, match="unknown component of the adapters 'unet'"):
        cf.lora(folder / "unet", adapter, only="unet")
    whole = cf.lora(folder, adapter).state_dict()
    expected = {k.removeprefix("unet/"): v for k, v in whole.items() if k.startswith("unet/")}
    assert_identical(cf.lora(folder / "unet", adapter, only="denoiser").state_dict(), expected)


def test_the_command_needs_diffusers_only_to_translate(tmp_path, monkeypatch):
    base = save(tmp_path / "base.safetensors", file := single_file(weights_of(pipeline(False))))
    adapter = factors(shapes_of(file), lambda path: "to_q" in path and path.removeprefix("model."))
    monkeypatch.setitem(sys.modules, "diffusers.loaders", None)
    expected = cf.lora(base, adapter, 0.5).state_dict()
    with pytest.raises(cf.CheckpointError, match="pip install diffusers"):
        cf.lora(base, factors({"conv_in.weight": (8, 4, 3, 3)}, "unet.{}".format))
    arguments = base, save(tmp_path / "lora.safetensors", adapter), "--only", "denoiser"
    cli("lora", *arguments, "--strengths", 0.5, "-o", tmp_path / "out.safetensors")
    assert_identical(load(tmp_path / "out.safetensors"), expected)


def flux_folder(file):
    from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers

    return convert_flux_transformer_checkpoint_to_diffusers({k: v.cpu() for k, v in file.items()})


@pytest.mark.parametrize(
    "naming", [lambda path: f"lora_unet_{kohya(path)}", "diffusion_model.{}".format]
)
def test_fused_factors_on_flux(naming, device):
    from diffusers import FluxPipeline

    file = tiny.flux_file()
    # diffusers drops the last layer's alphas.
    adapter = {
        k: v
        for k, v in factors(shapes_of(file), naming).items()
        if not re.search("final.*alpha", k)
    }
    theirs = deltas_of(FluxPipeline.lora_state_dict(copy.deepcopy(adapter)))
    expected = flux_folder(file)
    for module, delta in theirs.items():
        name = f"{module.removeprefix('transformer.')}.weight"
        expected[name] = expected[name] + delta
    assert len(theirs) == sum(tensor.ndim == 2 for tensor in expected.values())
    assert_near(cf.lora(flux_folder(file), adapter).state_dict(device=device), expected, 1e-5)
    assert_near(flux_folder(cf.lora(file, adapter).state_dict()), expected, 1e-5)


def test_split_factors_of_any_kind_slide_in_a_flux_file(device):
    file = {IN_A_FILE + name: tensor for name, tensor in tiny.flux_file().items()}
    folder = flux_folder(file)
    first = factors(shapes_of(folder), lambda path: "to_k" not in path and f"transformer.{path}")
    second = factors(
        shapes_of(folder), lambda path: "_v" in path and f"lora_transformer_{kohya(path)}"
    )
    second["lora_transformer_transformer_blocks_1_attn_to_v.dora_scale"] = torch.ones(3072, 1)
    second["transformer.transformer_blocks.0.attn.norm_q.weight"] = torch.ones(128)
    second |= {f"transformer.transformer_blocks.0.attn.to_{x}.bias": torch.ones(3072) for x in "qv"}
    target = {name: tensor.to(device, copy=True) for name, tensor in file.items()}
    slider = cf.lora(target, [first, second]).bind(target)
    for strengths in [2, 2], [0.5, -1]:
        slider.set(strengths)
    assert_near(flux_folder(target), cf.lora(folder, [first, second], [0.5, -1]).state_dict(), 1e-5)


def test_an_adapter_that_names_one_tensor_in_both_layouts_is_refused():
    shapes = {
        "double_blocks.0.img_attn.qkv.weight": (9216, 8),
        "transformer_blocks.0.attn.to_k.weight": (3072, 8),
    }
    for base in (file := tiny.flux_file()), flux_folder(file):
        with pytest.raises(cf.MismatchError, match="twice, under the names of two layouts"):
            cf.lora(base, factors(shapes, "diffusion_model.{}".format))


def fused_by_diffusers(model, loader, adapter):
    (model := copy.deepcopy(model)).load_lora_adapter(
        loader.lora_state_dict(copy.deepcopy(adapter))
    )
    model.fuse_lora()
    return {
        k.replace(".base_layer", ""): v for k, v in model.state_dict().items() if "lora_" not in k
    }


@pytest.mark.parametrize("style", ["kohya", "ComfyUI", "DiffSynth", "diffusers"])
def test_wan(style):
    from diffusers import WanPipeline
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers as convert

    def naming(path):
        own = tiny.renamed(path, tiny.IN_WAN)
        names = {"kohya": f"lora_unet_{kohya(own)}", "diffusers": f"transformer.{path}"}
        return path.startswith("blocks") and names.get(style, f"diffusion_model.{own}")

    folder = (model := tiny.wan()).state_dict()
    file = {tiny.renamed(name, tiny.IN_WAN): tensor for name, tensor in folder.items()}
    adapter = factors(shapes_of(folder), naming, alpha=style in ("kohya", "ComfyUI"))
    expected = fused_by_diffusers(model, WanPipeline, adapter)
    if style == "DiffSynth":
        adapter = {
            k.partition(".")[2].replace(".weight", ".default.weight"): v for k, v in adapter.items()
        }
    assert_near(cf.lora(model, adapter).state_dict(), expected, 1e-5)
    assert_near(convert(cf.lora(file, adapter).state_dict()), expected, 1e-5)


@pytest.mark.parametrize("flat", [False, True])
def test_differences_for_all_of_wan(flat):
    folder, adapter = tiny.wan().state_dict(), {}
    for name, tensor in folder.items():
        module, _, leaf = tiny.renamed(name, tiny.IN_WAN).rpartition(".")
        module = (
            f"lora_unet_{kohya(module)}"
            if flat and leaf != "modulation"
            else f"diffusion_model.{module}"
        )
        adapter[module + {"weight": ".diff", "bias": ".diff_b", "modulation": ".diff_m"}[leaf]] = (
            tensor
        )
    assert_identical(cf.lora(folder, adapter).state_dict(), {k: 2 * v for k, v in folder.items()})
    both = {f"{own}/{k}": v for own in ("transformer", "transformer_2") for k, v in folder.items()}
    with pytest.raises(cf.MismatchError, match="has two transformers"):
        cf.lora(both, adapter)


@pytest.mark.parametrize(
    "naming", [lambda path: f"lora_unet_{kohya(path)}", "diffusion_model.{}".format]
)
def test_qwen_image(naming):
    from diffusers import QwenImagePipeline

    folder = (model := tiny.qwen_image()).state_dict()
    adapter = factors(shapes_of(folder), naming)
    expected = fused_by_diffusers(model, QwenImagePipeline, adapter)
    for prefix in "", "transformer/", IN_A_FILE:
        result = cf.lora({prefix + k: v for k, v in folder.items()}, adapter).state_dict()
        assert_near({k.removeprefix(prefix): v for k, v in result.items()}, expected, 1e-5)


def test_a_bake_in_place_onto_part_of_a_fused_tensor():
    file = tiny.flux_file()
    adapter = factors(
        shapes_of(flux_folder(file)), lambda path: "to_k" in path and f"transformer.{path}"
    )
    expected = cf.lora(file, adapter).state_dict()
    cf.lora(file, adapter).into(file)
    assert_identical(file, expected)


@pytest.mark.parametrize("sd", [True], indirect=True)
@pytest.mark.filterwarnings("ignore:.*has PEFT's names")
def test_a_sum_has_one_naming_or_is_refused(sd):
    def named(style, modules, alpha=False, **changes):
        own = factors(shapes_of(weights_of(pipe)), sd_naming(style, True, modules), alpha)
        return {tiny.renamed(name, changes): tensor for name, tensor in own.items()}

    _, pipe, folder, _ = sd
    older = {"lora_A": "lora.down", "lora_B": "lora.up", "text_model.": ""}
    unscaled = {k: v for k, v in named("kohya", "to_q", True).items() if "alpha" not in k}
    for pair in (
        [named("diffusers", "to_q|_proj$"), named("diffusers", "to_[qk]|_proj$|fc", **older)],
        [unscaled, named("kohya", "to_[qk]", True)],
    ):
        (fused := copy.deepcopy(pipe)).load_lora_weights(cf.combine_adapters(pair).state_dict())
        fused.fuse_lora()
        assert_near(by_folder(cf.lora(folder, pair)), weights_of(fused), 1e-4)
    peft = named("diffusers", "to_q", **{"^unet": "base_model.model"})
    for pair in (
        [named("kohya", "to_q"), named("kohya", "to_q", input_blocks="down_blocks")],
        [peft, named("ComfyUI", "to_q")],
        [peft, named("diffusers", "fc1", text_encoder_2="text_encoder")],
    ):
        with pytest.raises(cf.ArgumentError, match="named in different ways"):
            cf.combine_adapters(pair)


@pytest.mark.parametrize("sd", [True], indirect=True)
def test_a_pipeline_that_is_compiled_fused_or_has_adapters(sd):
    _, pipe, folder, _ = sd
    adapter = factors(shapes_of(weights_of(pipe)), sd_naming("kohya", True, "attn1"))
    expected, pipe = cf.lora(folder, adapter).state_dict(), copy.deepcopy(pipe)
    slider = cf.lora(pipe, adapter).bind(pipe)
    pipe.unet.fuse_qkv_projections()
    with pytest.raises(cf.ArgumentError, match="unfuse_qkv_projections"):
        slider.set(1)
    (pipe := copy.deepcopy(sd[1])).load_lora_weights(dict(adapter))
    pipe.unet = torch.compile(pipe.unet)
    with pytest.warns(cf.CheckpointWarning, match="left out the (adapters|textual inversions)"):
        baked = cf.lora(pipe, adapter | {"bundle_emb.style.clip_l": torch.ones(1, 8)})
    assert_identical(baked.state_dict(), expected)
