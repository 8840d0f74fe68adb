"""Load, hash, summarize and interpolate model checkpoints, fast.

Importing this package imports neither torch nor scipy.
"""

from ckpt_fast.blending.checkpoint import Checkpoint
from ckpt_fast.blending.results import Batch, Blend
from ckpt_fast.blending.slider import Slider
from ckpt_fast.caches import release_memory
from ckpt_fast.dropin.interpolate import (
    bspline_interpolate_states,
    lora_scale_states,
    neighbor_interpolate_states,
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
)
from ckpt_fast.formats.publish import restore
from ckpt_fast.methods.curve import Curve
from ckpt_fast.methods.linear import blend, copy
from ckpt_fast.version import VERSION as __version__
