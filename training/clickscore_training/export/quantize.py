"""Opt-in graphs whose large dense layers have fewer digits: static int8 for CPUs, float16 for GPUs.

Scales are fixed here, and are the same in both graphs. Dynamic quantisation would make a score depend on its batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from clickscore.cpus import usable_cpus
from clickscore.encoding.encoder import Inputs
from clickscore.progress import say
from clickscore.runtime.session import RuntimeOptions, Session, probabilities
from clickscore_training.evaluation.metrics import Outcomes
from clickscore_training.evaluation.predict import EncodedRows, split_batch
from clickscore_training.export.graphs import save

Precision = Literal["int8", "float16"]
Matrix = NDArray[np.float32]

MOST_AUC_LOST, MOST_CLICKS_CHANGED = 0.001, 0.01
_LEAST_WEIGHTS = 1 << 14
_BATCH_ROWS, _CALIBRATION_ROWS, _CHECKED_ROWS = 128, 4096, 100_000
_MOST_PADDED_CELLS = 1 << 16  # in a batch; fewer take less memory and more runs


@dataclass(frozen=True)
class Quantization:
    precision: Precision
    calibration: EncodedRows
    valid: EncodedRows
    outcomes: Outcomes


@dataclass(frozen=True)
class _Layer:
    node: ir.Node
    weights: Matrix  # (inputs, outputs)
    digest: bytes


def add_quantized_graphs(
    folder: Path, graphs: dict[str, str], reduction: Quantization
) -> tuple[dict[str, str], dict[str, Any]]:
    """The added graphs by role, which are none if they fail the check, and the check's figures."""
    precision, before = reduction.precision, set(folder.iterdir())
    models = {role: ir.load(folder / graphs[role]) for role in ("rows", "slate")}
    layers = {role: list(_dense_layers(model)) for role, model in models.items()}
    in_both = set.intersection(*({layer.digest for layer in own} for own in layers.values()))
    ranges = _input_ranges(folder / graphs["rows"], reduction.calibration) if precision == "int8" else {}
    for role, model in models.items():
        for layer in layers[role]:
            if layer.digest in in_both:
                _replace(model.graph, layer, ranges.get(layer.digest))
        ir.passes.common.RemoveUnusedNodesPass()(model)
    files = {f"{role}_{precision}": f"{role}_{precision}.onnx" for role in models}
    save(dict(zip(files.values(), models.values(), strict=True)), folder, f"weights_{precision}.bin")
    figures = _compare(folder / graphs["rows"], folder / files[f"rows_{precision}"], reduction)
    passes = figures["auc_lost"] <= MOST_AUC_LOST and abs(figures["clicks_changed"]) <= MOST_CLICKS_CHANGED
    found = f"loses {figures['auc_lost']:.5f} of validation AUC and changes clicks by {figures['clicks_changed']:+.2%}"
    if passes and in_both:
        say(f"{precision} {found}")
        return files, figures
    say(f"the bundle stays float32: {f'{precision} {found}' if in_both else 'no layer is large enough to gain'}")
    for file in set(folder.iterdir()) - before:
        file.unlink()
    return {}, figures


def _dense_layers(model: ir.Model) -> Iterator[_Layer]:
    for node in model.graph:
        if node.op_type in ("Gemm", "MatMul") and not node.attributes.get_int("transA") and (operand := node.inputs[1]):
            turns = node.attributes.get_int("transB", 0)
            if (source := operand.producer()) and source.op_type == "Transpose" and source.inputs[0]:
                operand, turns = source.inputs[0], turns + 1
            tensor = operand.const_value
            if tensor is not None and len(tensor.shape) == 2 and tensor.size >= _LEAST_WEIGHTS:
                weights = np.ascontiguousarray(tensor.numpy().T if turns % 2 else tensor.numpy())
                yield _Layer(node, weights, xxh3_128_digest(weights.data))


def _batches(source: EncodedRows, graph: Session, rows: NDArray[np.int64]) -> Iterator[Inputs]:
    names = [each.name for each in graph.session.get_inputs()]
    lists = [each.name for each in graph.session.get_inputs() if not isinstance(each.shape[1], int)]

    def fits(inputs: Inputs) -> bool:
        """A graph works on the padding too, and may cross two lists."""
        longest = sorted(inputs[name].shape[1] for name in lists)[-2:]
        return len(inputs[names[0]]) * math.prod(longest) <= _MOST_PADDED_CELLS

    for start in range(0, len(rows), _BATCH_ROWS):
        inputs = source.inputs(rows[start : start + _BATCH_ROWS])
        yield from split_batch({name: inputs[name] for name in names}, fits)


def _spread(source: EncodedRows, most: int) -> NDArray[np.int64]:
    return np.linspace(0, len(source) - 1, min(len(source), most)).astype(np.int64)


def _input_ranges(rows_graph: Path, rows: EncodedRows) -> dict[bytes, Matrix]:
    """For each dense layer, the largest size of each of its inputs."""
    model = ir.load(rows_graph)
    watched = {layer.digest: value for layer in _dense_layers(model) if (value := layer.node.inputs[0])}
    model.graph.outputs.extend(dict.fromkeys(watched.values()))
    ir.save(model, probe := rows_graph.with_name("calibration.onnx"))
    graph, ranges = Session(probe, RuntimeOptions(threads=usable_cpus())), dict[bytes, Matrix]()
    probe.unlink()
    for inputs in _batches(rows, graph, _spread(rows, _CALIBRATION_ROWS)) if watched else ():
        for digest, values in zip(
            watched, graph.session.run([each.name for each in watched.values()], inputs), strict=True
        ):
            ranges[digest] = np.maximum(ranges.get(digest, 0), np.abs(values.reshape(-1, values.shape[-1])).max(axis=0))
    return {digest: np.maximum(own, 0.05 * own.mean() + 1e-12) for digest, own in ranges.items()}


def _replace(graph: ir.Graph, layer: _Layer, ranges: Matrix | None) -> None:
    """With `ranges`, by int8; without, by float16."""
    node = layer.node

    def step(operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in inputs]
        graph.insert_before(node, added := ir.node(operator, values, attributes))
        return added.outputs[0]

    def constant(array: Any) -> ir.Value:
        name = f"reduced_{len(graph.initializers)}"
        graph.register_initializer(value := ir.val(name, const_value=ir.tensor(np.asarray(array), name=name)))
        return value

    if ranges is None:
        halved = step("Cast", node.inputs[0], to=ir.DataType.FLOAT16)
        result = step("Cast", step("MatMul", halved, layer.weights.astype(np.float16)), to=ir.DataType.FLOAT)
    else:  # each input has its own scale, which goes into the weights
        weights = layer.weights * (ranges / 127)[:, None]
        scales = np.maximum(np.abs(weights).max(axis=0), 1e-20) / 127
        levels = step("QuantizeLinear", step("Mul", node.inputs[0], 127 / ranges), np.float32(1), np.uint8(128))
        sums = step("MatMulInteger", levels, np.rint(weights / scales).astype(np.int8), np.uint8(128), np.int8(0))
        result = step("Mul", step("Cast", sums, to=ir.DataType.FLOAT), scales)
    if len(node.inputs) > 2:
        result = step("Add", result, node.inputs[2])
    ir.convenience.replace_all_uses_with(node.outputs[0], result)
    graph.remove(node, safe=True)


def _compare(exact: Path, reduced: Path, reduction: Quantization) -> dict[str, Any]:
    rows = _spread(reduction.valid, _CHECKED_ROWS)
    outcomes = reduction.outcomes.where(np.isin(np.arange(len(reduction.valid)), rows))
    before, after = (
        np.concatenate([graph.logits(inputs) for inputs in _batches(reduction.valid, graph, rows)], dtype=np.float64)
        for graph in (Session(path, RuntimeOptions(threads=usable_cpus())) for path in (exact, reduced))
    )
    clicks = [outcomes.estimate(probabilities(logits)).mean for logits in (before, after)]
    return {
        "precision": reduction.precision,
        "auc_lost": (outcomes.measure(before).get("auc") or 0) - (outcomes.measure(after).get("auc") or 0),
        "clicks_changed": clicks[1] / clicks[0] - 1,
        "largest_logit_error": float(np.abs(before - after).max()),
    }
