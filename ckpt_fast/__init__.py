"""Load, hash, summarize and interpolate model checkpoints, fast.

Importing this package imports neither torch nor scipy.
"""

import importlib
from types import ModuleType

from ckpt_fast.caches import release_memory
from ckpt_fast.dropin.binary_layers import get_bnn_meta, get_bnn_weights, load_bnn, save_bnn
from ckpt_fast.dropin.hashing import (
    convert_keys_dict_to_single_str,
    convert_state_dict_keys_to_single_str,
    convert_state_dict_to_keys_dict,
    hash_model_file,
    hash_state_dict_keys,
    load_keys_dict,
    load_keys_dict_from_bin,
    load_keys_dict_from_safetensors,
)
from ckpt_fast.dropin.interpolate import (
    bspline_interpolate_states,
    lora_scale_states,
    neighbor_interpolate_states,
)
from ckpt_fast.dropin.load import (
    load_state_dict,
    load_state_dict_from_bin,
    load_state_dict_from_safetensors,
)
from ckpt_fast.dropin.packages import capture_init, load_model, save_with_checksum, serialize_model
from ckpt_fast.dropin.states import copy_state, get_quantizer, get_state, set_state, swap_state
from ckpt_fast.dropin.summary import (
    export_top_layers_to_csv,
    get_top_layers,
    load_config,
    load_model_summary,
    print_config,
    print_memory_usage,
    print_trainable_parameters,
    summarize_model,
)
from ckpt_fast.dropin.training import (
    freeze_parameters,
    generate_sample_test,
    prepare_model_for_eval,
    prepare_model_for_training,
)
from ckpt_fast.errors import (
    ArgumentError,
    ChangedError,
    CheckpointError,
    CheckpointWarning,
    DeviceError,
    FormatError,
    MismatchError,
    MissingFileError,
    MissingPackageError,
    NonFiniteError,
    OutputExistsError,
    StorageError,
    WorkerError,
)
from ckpt_fast.methods.adapter_extraction import extract_lora
from ckpt_fast.methods.adapter_sums import combine_adapters
from ckpt_fast.methods.average import average
from ckpt_fast.methods.curve import Curve
from ckpt_fast.methods.linear import blend, copy
from ckpt_fast.methods.lora import lora
from ckpt_fast.models.checkpoint import Checkpoint
from ckpt_fast.recipes.merge import merge
from ckpt_fast.recipes.recipe import recipe
from ckpt_fast.reports.comparison import diff
from ckpt_fast.reports.digests import content_hash, hashes
from ckpt_fast.reports.overview import inspect
from ckpt_fast.sinks.results import Batch, Blend
from ckpt_fast.sinks.saving import restore
from ckpt_fast.sinks.slider import Slider
from ckpt_fast.version import VERSION

__version__ = VERSION

__all__ = [
    "ArgumentError",
    "Batch",
    "Blend",
    "ChangedError",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "Curve",
    "DeviceError",
    "FormatError",
    "MismatchError",
    "MissingFileError",
    "MissingPackageError",
    "NonFiniteError",
    "OutputExistsError",
    "Slider",
    "StorageError",
    "WorkerError",
    "average",
    "blend",
    "bspline_interpolate_states",
    "capture_init",
    "combine_adapters",
    "content_hash",
    "convert_keys_dict_to_single_str",
    "convert_state_dict_keys_to_single_str",
    "convert_state_dict_to_keys_dict",
    "copy",
    "copy_state",
    "diff",
    "export_top_layers_to_csv",
    "extract_lora",
    "freeze_parameters",
    "generate_sample_test",
    "get_bnn_meta",
    "get_bnn_weights",
    "get_quantizer",
    "get_state",
    "get_top_layers",
    "hash_model_file",
    "hash_state_dict_keys",
    "hashes",
    "inspect",
    "load_bnn",
    "load_config",
    "load_keys_dict",
    "load_keys_dict_from_bin",
    "load_keys_dict_from_safetensors",
    "load_model",
    "load_model_summary",
    "load_state_dict",
    "load_state_dict_from_bin",
    "load_state_dict_from_safetensors",
    "lora",
    "lora_scale_states",
    "merge",
    "neighbor_interpolate_states",
    "prepare_model_for_eval",
    "prepare_model_for_training",
    "print_config",
    "print_memory_usage",
    "print_trainable_parameters",
    "recipe",
    "release_memory",
    "restore",
    "save_bnn",
    "save_with_checksum",
    "serialize_model",
    "set_state",
    "summarize_model",
    "swap_state",
]


def __getattr__(name: str) -> ModuleType:
    """`reference` loads torch and scipy, so it is imported only when asked for."""
    if name != "reference":
        raise AttributeError(f"module 'ckpt_fast' has no attribute {name!r}")
    return importlib.import_module("ckpt_fast.reference")
