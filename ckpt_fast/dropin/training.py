"""Preparing a model for training or evaluation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from ckpt_fast.errors import NonFiniteError

if TYPE_CHECKING:
    import torch

Module = TypeVar("Module", bound="torch.nn.Module")

_FP16_OVERFLOWS_FROM = 65520
_MASK = -1e9


def freeze_parameters(module: torch.nn.Module) -> None:
    module.requires_grad_(False)
    module.eval()


def prepare_model_for_training(model: Any) -> Any:
    """Freeze and widen the parameters, and turn on gradient checkpointing."""
    import torch

    for parameter in model.parameters():
        parameter.requires_grad = False
        if parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.float()
    # With every parameter frozen, checkpointed layers would otherwise get no gradient at all.
    if hasattr(model, "enable_input_require_grads"):
        model.enable_input_require_grads()
    else:
        model.get_input_embeddings().register_forward_hook(_require_grad)
    model.gradient_checkpointing_enable()
    return model


def _require_grad(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
    output.requires_grad_(True)


def prepare_model_for_eval(model: Module) -> Module:
    """Eval mode, frozen, and fp16. If a parameter would overflow, nothing is changed."""
    floats = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    for name, parameter in floats.items():
        if _overflows_fp16(parameter.data):
            raise NonFiniteError(f"the parameter {name!r} is out of range for float16", name)
    freeze_parameters(model)
    for parameter in floats.values():
        parameter.data = parameter.data.half()
    return model


def _overflows_fp16(tensor: torch.Tensor) -> bool:
    import torch

    if tensor.is_meta or not tensor.numel() or torch.finfo(tensor.dtype).max < _FP16_OVERFLOWS_FROM:
        return False
    least, most = tensor.aminmax()
    if least.item() > -_FP16_OVERFLOWS_FROM and most.item() < _FP16_OVERFLOWS_FROM:
        return False
    return bool((tensor.half().isinf() & tensor.isfinite() & (tensor.double() > _MASK)).any())


def generate_sample_test(
    model: Any, tokenizer: Any, *, prompt: str = "What is the capital of France?"
) -> None:
    """Print the model's continuation of a short prompt, up to 60 tokens in all."""
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    tokens = model.generate(
        inputs["input_ids"], attention_mask=inputs.get("attention_mask"), max_length=60
    )
    print(
        tokenizer.batch_decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )[0]
    )
