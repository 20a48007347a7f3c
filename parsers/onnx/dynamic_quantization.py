"""Find the layers that ONNX Runtime's dynamic quantizer spells out, and make each one node.

It writes DynamicQuantizeLinear, an integer product, a Cast, and a Mul by the two scales. As one
node that is a dynamic-range layer of TfLite's, which quantizes each row or image by itself.
"""

from __future__ import annotations

from dataclasses import replace

from litekiln.parsers.source import SourceGraph, SourceNode

# Both take the float input, the weights, their scales, their zero points and a bias.
DYNAMIC_PRODUCT = "com.microsoft.DynamicQuantizeMatMul"
DYNAMIC_CONVOLUTION = "DynamicQuantizeLinear and ConvInteger"
_FUSED = {"MatMulInteger": DYNAMIC_PRODUCT, "ConvInteger": DYNAMIC_CONVOLUTION}


def fuse_dynamic_layers(graph: SourceGraph, outer_constants: set[str]) -> None:
    """Replace the last node of each such layer. The others stay, and are translated only if needed."""
    matcher = _Matcher(graph, outer_constants)
    graph.nodes = [matcher.fused(node) or node for node in graph.nodes]
    for node in graph.nodes:
        for body in node.bodies:
            fuse_dynamic_layers(body, matcher.constants)


class _Matcher:
    def __init__(self, graph: SourceGraph, outer_constants: set[str]) -> None:
        self.writers = {name: node for node in graph.nodes for name in node.outputs}
        self.constants = {"", *outer_constants, *graph.constants}
        for node in graph.nodes:
            if node.operator in ("Constant", "Identity", "Transpose") and self.constants.issuperset(
                node.inputs
            ):
                self.constants.update(node.outputs)

    def operands(self, name: str, operator: str) -> list[str]:
        """The inputs of the node that writes a tensor, if it has this operator; or else names of nothing."""
        writer = self.writers.get(name) if name else None
        return [*(writer.inputs if writer and writer.operator == operator else ()), "", ""]

    def fused(self, node: SourceNode) -> SourceNode | None:
        if node.operator != "Mul" or len(node.inputs) != 2:
            return None
        return self._layer(node, *node.inputs) or self._layer(node, *reversed(node.inputs))

    def _layer(self, last: SourceNode, reals: str, scales: str) -> SourceNode | None:
        sums, bias, factors = self.operands(reals, "Cast")[0], "", self.operands(scales, "Mul")[:2]
        if addends := list(filter(None, self.operands(sums, "Add"))):
            sums, bias = addends[0], self._float_bias(addends[-1], factors)
        layer = self.writers.get(sums)
        if not layer or layer.operator not in _FUSED or (addends and not bias):
            return None
        integers, weights, zero_point, weight_zero_points = [*layer.inputs, "", "", "", ""][:4]
        quantizer = self.writers.get(integers)
        if not quantizer or quantizer.operator != "DynamicQuantizeLinear" or len(quantizer.outputs) != 3:
            return None
        if zero_point != quantizer.outputs[2] or quantizer.outputs[1] not in factors:
            return None
        weight_scales = factors[1 - factors.index(quantizer.outputs[1])]
        if not self.constants.issuperset([weights, weight_scales, weight_zero_points]):
            return None
        inputs = [*quantizer.inputs[:1], weights, weight_scales, weight_zero_points, bias]
        return replace(layer, operator=_FUSED[layer.operator], inputs=inputs, outputs=last.outputs)

    def _float_bias(self, addend: str, factors: list[str]) -> str:
        """The bias behind an integer addend, which older quantizers scale and round at run time."""
        for operator in ("Reshape", "Cast", "Floor"):
            addend = self.operands(addend, operator)[0]
        bias, divisor = self.operands(addend, "Div")[:2]
        return bias if sorted(self.operands(divisor, "Mul")[:2]) == sorted(factors) else ""
