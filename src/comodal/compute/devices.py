"""The device on which dense algebra runs. The same code serves NumPy and torch through the array API."""

from types import ModuleType

import numpy as np

from comodal.compute.arrays import DeviceArray
from comodal.errors import ComodalError, import_optional

# A GPU needs large blocks to hide the cost of launching kernels and of waiting for their results.
_GPU_BLOCK_MULTIPLE = 8


class Device:
    """`cpu` is NumPy. `cuda` or `cuda:N` is torch on a GPU, and `torch` is the same code path on the CPU.

    Attributes:
        xp: the array API namespace.
        torch_name: the device's name in torch.
        block_multiple: how many times larger than on the CPU a block of rows should be.
    """

    def __init__(self, name: str = "cpu") -> None:
        self.name = name
        self.xp: ModuleType = np
        self.torch_name = "cpu" if name == "torch" else name
        self.block_multiple = _GPU_BLOCK_MULTIPLE if name.startswith("cuda") else 1
        if name == "cpu":
            return
        kind, _, index = name.partition(":")
        if name != "torch" and not (kind == "cuda" and (index or "0").isdecimal()):
            raise ComodalError(f"unknown device {name!r}; choose from cpu, cuda, cuda:N, torch")
        gpu_count = import_optional("torch", "torch").cuda.device_count()
        if kind == "cuda" and int(index or 0) >= gpu_count:
            raise ComodalError(f"device {name!r} is not available: torch sees {gpu_count} GPUs; use cpu")
        self.xp = import_optional("array_api_compat.torch", "torch")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Device, (self.name,)

    def from_numpy(self, array: np.ndarray) -> DeviceArray:
        """Return `array` on this device."""
        if self.xp is np:
            return array
        return self.xp.asarray(np.require(array, requirements=["C", "W"]), device=self.torch_name)

    def to_numpy(self, array: DeviceArray) -> np.ndarray:
        """Return an array of this device in host memory."""
        return array if self.xp is np else array.cpu().numpy()


CPU = Device()
