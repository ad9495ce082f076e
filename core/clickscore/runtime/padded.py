"""Run the rows graph at a few fixed sizes, on buffers that stay on the device.

A GPU needs that to reuse its plans, and to replay a captured CUDA graph in place of launching each kernel.
A batch whose fixed size would pass the limit on cells runs at its own size, on buffers that are not kept.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnxruntime import OrtValue, RunOptions

from clickscore.encoding.encoder import Inputs
from clickscore.runtime.batch_limits import BatchLimits
from clickscore.runtime.outputs import LOGIT
from clickscore.runtime.session import Logits, Session, Tensors, capture_lock

# The fixed shapes. More of them waste less work on padding; fewer need less device memory and a shorter warm-up.
BATCH_SIZES = (16, 128, 512, 2048)
_LIST_WIDTHS = (8, 64, 1000)  # the last must be at least MAX_LIST_LENGTH

RUNS_TO_CAPTURE = 3  # ONNX Runtime has captured a shape's CUDA graph after this many runs
_NOT_CAPTURED = -1  # ONNX Runtime's graph id for a run that is not to become a CUDA graph


@dataclass
class _Buffers:
    """The device buffers of one batch shape, bound to the session."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    binding: Any
    options: Any
    runs_to_capture: int


def _run_options(graph_id: int) -> Any:
    options = RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class PaddedSession:
    """Wraps a `Session` to pad each batch to a fixed shape. Call it from one thread at a time.

    Padding is id 0, which every graph accepts. A batch may have at most the last of BATCH_SIZES rows.
    """

    def __init__(self, session: Session, device: str, batch_limits: BatchLimits) -> None:
        self._session, self._device, self._batch_limits = session.session, device, batch_limits
        self._output_names = session.output_names
        self._widths = {width: batch_limits.widths(width) for width in _LIST_WIDTHS}
        self._max_rows = {width: batch_limits.rows_that_fit(widths) for width, widths in self._widths.items()}
        self._buffers: dict[tuple[int, int], _Buffers] = {}

    def logits(self, inputs: Inputs) -> Logits:
        return self.outputs(inputs)[LOGIT]

    def outputs(self, inputs: Inputs) -> Tensors:
        """Run the graph, and return its outputs by name, without the padding rows."""
        num_rows = len(next(iter(inputs.values())))
        size = next(size for size in BATCH_SIZES if size >= num_rows)
        longest = max((inputs[name].shape[1] for name in self._batch_limits.max_lengths), default=0)
        width = next(width for width in _LIST_WIDTHS if width >= longest)
        if size > self._max_rows[width]:
            return self._run(self._bind(inputs, num_rows, _NOT_CAPTURED), inputs, num_rows)
        widths = self._widths[width]
        padded = {}
        for name, ids in inputs.items():
            padded[name] = np.zeros((size, widths.get(name) or ids.shape[1]), ids.dtype)
            padded[name][:num_rows, : ids.shape[1]] = ids
        if (size, width) not in self._buffers:
            self._buffers[size, width] = self._bind(padded, size, 1 + len(self._buffers))
        return self._run(self._buffers[size, width], padded, num_rows)

    def _run(self, buffers: _Buffers, inputs: Inputs, num_rows: int) -> Tensors:
        for name, ids in inputs.items():
            buffers.inputs[name].update_inplace(np.ascontiguousarray(ids))
        if not buffers.runs_to_capture:
            self._session.run_with_iobinding(buffers.binding, buffers.options)
        elif capture_lock.acquire(blocking=False):
            try:
                self._session.run_with_iobinding(buffers.binding, buffers.options)
                buffers.runs_to_capture -= 1
            finally:
                capture_lock.release()
        else:  # a session is being opened, so a later run captures
            self._session.run_with_iobinding(buffers.binding, _run_options(_NOT_CAPTURED))
        return {name: value.numpy()[:num_rows].copy() for name, value in buffers.outputs.items()}

    def _bind(self, example: Inputs, size: int, graph_id: int) -> _Buffers:
        """Allocate and bind device buffers for inputs shaped like `example`."""

        def on_device(shape: tuple[int, ...], dtype: type) -> Any:
            return OrtValue.ortvalue_from_shape_and_type(list(shape), dtype, self._device, 0)

        inputs = {name: on_device(ids.shape, ids.dtype.type) for name, ids in example.items()}
        outputs = {name: on_device((size,), np.float32) for name in self._output_names}
        runs = 0 if graph_id == _NOT_CAPTURED else RUNS_TO_CAPTURE
        buffers = _Buffers(inputs, outputs, self._session.io_binding(), _run_options(graph_id), runs)
        for name, value in inputs.items():
            buffers.binding.bind_ortvalue_input(name, value)
        for name, value in outputs.items():
            buffers.binding.bind_ortvalue_output(name, value)
        return buffers
