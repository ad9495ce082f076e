"""Cut a graph at its towers: one part for a candidate alone, and a head for the rest."""

import onnx_ir as ir

from clickscore.encoding.encoder import Encoder
from clickscore_training.layers.towers import LEAST_SAVING, MARK


def cut(model: ir.Model, encoder: Encoder) -> dict[str, ir.Model]:
    """The two graphs by role, or none if too much of what is marked depends on the context."""
    graph = model.graph
    candidate = {block.name for block in encoder.input_specs(["candidate"])}
    inputs = [value for value in graph.inputs if value.name in candidate]
    of_context, kept = set(graph.inputs) - set(inputs), list[ir.Value]()
    saving = 0
    for node in list(graph):
        if not of_context.isdisjoint(node.inputs):
            of_context.update(node.outputs)
        if node.op_type == MARK:
            node.domain, node.op_type, own = "", "Identity", node.attributes.pop("saving").as_int()
            if node.outputs[0] not in of_context:
                node.outputs[0].name = f"tower_{len(kept)}"
                kept.append(node.outputs[0])
                saving += own
    graph.opset_imports.pop("clickscore", None)
    if saving < LEAST_SAVING:
        return {}
    parts = {"tower": (inputs, kept), "head": ([*graph.inputs, *kept], graph.outputs[:1])}
    return {
        role: ir.Model(ir.convenience.extract(graph, *ends), ir_version=model.ir_version)
        for role, ends in parts.items()
    }
