"""These names have moved. Import them from the modules below."""

from conversion.checkpoint import Checkpoint  # noqa: F401
from conversion.filenames import INDEX_FILE, ORBAX_MANIFEST, SINGLE_FILE  # noqa: F401
from conversion.tensor_file import TensorFile  # noqa: F401
from conversion.tensors import (  # noqa: F401
    BUFFERS,
    DTYPE_NAMES,
    DTYPES,
    FLOAT_DTYPES,
    Tensors,
    TensorSpec,
    aligned_bytes,
    split_range,
)
