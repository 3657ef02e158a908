import numpy as np
from numpy.typing import NDArray

def kernels() -> list[str]: ...
def run(
    kernel: str,
    p: NDArray[np.float32],
    p_rows: NDArray[np.int64],
    q: NDArray[np.float32],
    q_rows: NDArray[np.int64],
    log_count: NDArray[np.float64],
    rescale: bool,
    scores: NDArray[np.float64],
    flags: NDArray[np.uint8],
    /,
) -> None: ...
