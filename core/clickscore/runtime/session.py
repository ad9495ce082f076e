"""ONNX Runtime sessions: embedding ids in, logits out."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, Literal

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.datasets import get_example

from clickscore.errors import InputError
from clickscore.runtime.outputs import LOGIT, PROBABILITY

Logits = NDArray[np.float32]
Tensors = dict[str, NDArray[Any]]
Scores = NDArray[np.float64]
Device = Literal["auto", "cpu", "cuda"]
# Calls a function on the thread that runs graphs, and returns its result.
SessionRunner = Callable[[Callable[[], Any]], Any]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

# Held to open a session, and to capture a CUDA graph. Opening synchronises the device and allocates on it, and either
# breaks a capture on any other thread.
capture_lock = Lock()


@dataclass(frozen=True)
class RuntimeOptions:
    """Where and how a bundle's graphs run."""

    cuda: bool = False
    threads: int = 1  # ONNX Runtime's intra-op threads
    tf32: bool = False  # faster and less exact matrix products on a GPU
    padded: bool = False  # run every request on the rows graph, in batches of fixed sizes
    cuda_graphs: bool = False  # capture each fixed size as a CUDA graph, and replay it
    exact: bool = False  # never use a bundle's int8 or float16 graphs


def runtime_options(device: Device, threads: int) -> RuntimeOptions:
    """Resolve a --device option. "auto" falls back to the CPU, and "cuda" raises InputError if CUDA does not work."""
    problem = None if device == "cpu" else _cuda_problem()
    if device == "cuda" and problem:
        raise InputError(f"--device cuda: {problem}")
    return RuntimeOptions(cuda=device != "cpu" and not problem, threads=threads)


@cache
def _cuda_problem() -> str | None:
    """Say why CUDA cannot be used, or return None.

    The GPU build lists CUDA even without a driver, so this runs a graph.
    """
    if _CUDA not in onnxruntime.get_available_providers():
        return "this ONNX Runtime has no CUDA support; replace onnxruntime with onnxruntime-gpu[cuda,cudnn]"
    try:
        session = _open_session(Path(get_example("sigmoid.onnx")), RuntimeOptions(cuda=True))
        session.run(None, {"x": np.zeros(session.get_inputs()[0].shape, np.float32)})
    except Exception as error:  # ONNX Runtime's errors share no base class
        return f"CUDA is not usable here; check the driver and the CUDA libraries ({str(error).strip()[:200]})"
    return None


@cache
def _preload_cuda() -> None:
    """Load the CUDA libraries that pip installed, which are on no search path. Each process must do so itself."""
    onnxruntime.preload_dlls()


@cache
def _has_vnni() -> bool:
    """Whether the CPU has VNNI.

    Without it, sums of int8 products overflow unless ONNX Runtime takes a path that is half as fast.
    """
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "_vnni" in cpuinfo.read_text()


def _open_session(path: Path, runtime: RuntimeOptions) -> Any:
    if runtime.cuda:
        _preload_cuda()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = runtime.threads
    options.log_severity_level = 3  # errors only
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning uses up a CPU quota
    options.add_session_config_entry("session.x64quantprecision", "0" if _has_vnni() else "1")
    cuda_options = {"use_tf32": int(runtime.tf32), "enable_cuda_graph": int(runtime.cuda_graphs)}
    providers: list[Any] = [(_CUDA, cuda_options), _CPU] if runtime.cuda else [_CPU]
    with capture_lock if runtime.cuda_graphs else nullcontext():
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=0)
    if runtime.cuda and _CUDA not in session.get_providers():
        raise RuntimeError("ONNX Runtime fell back to the CPU")
    return session


class Session:
    """One ONNX graph, loaded. Safe to call from several threads."""

    def __init__(self, path: Path, runtime: RuntimeOptions) -> None:
        self.session = _open_session(path, runtime)
        self.output_names = [output.name for output in self.session.get_outputs() if output.name != PROBABILITY]

    def outputs(self, inputs: Tensors) -> Tensors:
        """Run the graph. Inputs and outputs are by name."""
        return dict(zip(self.output_names, self.session.run(self.output_names, inputs), strict=True))

    def logits(self, inputs: Tensors) -> Logits:
        """Run a model's graph, and return the click logits: (num_rows,)."""
        return self.outputs(inputs)[LOGIT]


def probabilities(logits: NDArray[np.floating[Any]]) -> Scores:
    """Return the sigmoid of logits, in float64. ONNX Runtime's own is 1% low at a logit of -13, and 0 at -18."""
    odds = np.exp(np.minimum(logits, 700, dtype=np.float64))
    scores: Scores = odds / (1 + odds)
    return scores
