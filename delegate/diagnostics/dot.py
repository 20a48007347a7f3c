"""The optimised graph in Graphviz's language."""

from __future__ import annotations

import re
from collections.abc import Sequence

from litekiln.diagnostics.layers import TFLITE, Layer, printable, shape_text

COLOURS = {"CpuAcc": "#c7e9c0", "GpuAcc": "#c6dbef", "CpuRef": "#fff3b0", TFLITE: "#fdd0a2"}
_LONGEST_TEXT = 100  # converters join the names of all that they fuse, and Graphviz limits a label's size


def dot_graph(layers: Sequence[Layer]) -> str:
    lines = [
        'node [shape="record"];',
        'edge [fontsize=8 fontcolor="blue" fontname="arial-bold"];',
        *map(_node, layers),
        *(
            f"{edge.source} -> {layer.guid} "
            + (f"[label=< {shape_text(edge.info.shape)} >];" if edge.info else '[style="dashed"];')
            for layer in layers
            for edge in layer.inputs
        ),
    ]
    return "digraph Optimized {\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _node(layer: Layer) -> str:
    facts = {
        "Guid": str(layer.guid),
        "LayerName": layer.name,
        "LayerType": layer.kind,
        "BackendID": layer.backend,
        **layer.parameters,
    }
    body = "".join(f"{key} : {_escaped(value)}\\l" for key, value in facts.items())
    colour = "white" if layer.kind in ("Input", "Output") else COLOURS[layer.backend]
    return f'{layer.guid} [label="{{{_escaped(layer.kind)}|{body}}}" style="filled" fillcolor="{colour}"];'


def _escaped(text: str) -> str:
    shown = printable(text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}...")
    return re.sub(r'[\\"{}|<>]', r"\\\g<0>", shown).replace("&", "&amp;")
