"""The digest kernel and a bare paced copy of the state, with no checks and no writes."""

import ctypes
from pathlib import Path

import torch

from bench.harness.drivers import build_driver
from bench.harness.workload import Workload
from bench.savers import Saver


class Floor(Saver):
    name = "the floor"
    restores = False

    def __init__(self, workload: Workload, directory: Path) -> None:
        """The optimizer must have taken a step, so that its state exists."""
        super().__init__(workload, directory)
        self.driver = ctypes.CDLL(build_driver("floor_driver", directory))
        tensors = workload.tensors().values()
        spans = [number for tensor in tensors for number in (tensor.data_ptr(), tensor.nbytes)]
        self.spans = (ctypes.c_size_t * len(spans))(*spans)
        self.stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self._call("open", torch.cuda.current_device(), self.spans, ctypes.c_size_t(len(tensors)))

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self.driver, f"floor_{name}")
        function.restype = ctypes.c_char_p
        if failure := function(*arguments):
            raise RuntimeError(failure.decode())

    def save(self) -> None:
        self._call("save", self.stream)

    def before_update(self) -> None:
        self._call("fence")
