"""Models with awkward names and shapes of flow, and Graphviz as the judge of a drawing."""

import json
import subprocess

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.model import Model, Signature
from litekiln.graph.tensor import DType, TensorInfo
from tests.delegate.models import left_to_tflite, start

AWKWARD = 'a"b{c}|<d>\\l\n[red]x[/bold]&amp;\x1b[2J../../é\\'


def awkward_network():
    builder = GraphBuilder()
    x = builder.input(AWKWARD, TensorInfo((2, 2), DType.FLOAT32))
    middle = left_to_tflite(builder, builder.add("FLOOR", [x], name=AWKWARD * 1000))
    return builder.finish([builder.add("NEG", [middle], name=f"../{AWKWARD}")])


def chain(*codes, shape=(2, 3)):
    builder, x = start(shape)
    for code in codes:
        x = builder.add(code, [x], name=code.lower())
    return builder.finish([x])


def two_signatures():
    graphs = [chain("NEG"), chain("ABS", "FLOOR", shape=(4,))]
    return Model(
        graphs, [Signature("negate", 0, {"a": 0}, {"b": 1}), Signature("size", 1, {"c": 0}, {"d": 2})]
    )


def loop(rounds):
    """A WHILE whose body doubles a vector."""
    infos = {"values": TensorInfo((2,), DType.FLOAT32), "count": TensorInfo((), DType.INT32)}
    main, condition, body = GraphBuilder(), GraphBuilder(), GraphBuilder()
    _, count = (condition.input(*item) for item in infos.items())
    goes_on = condition.finish([condition.add("LESS", [count, np.array(rounds, np.int32)], dtype=DType.BOOL)])
    values, count = (body.input(*item) for item in infos.items())
    step = body.finish([body.add("ADD", [values, values]), body.add("ADD", [count, np.array(1, np.int32)])])
    operands = [main.input("x", infos["values"]), np.array(0, np.int32)]
    results = main.add_many(
        "WHILE", operands, shapes=[(2,), ()], cond_subgraph_index=1, body_subgraph_index=2
    )
    main.graph.tensors[results[1]] = body.graph.tensors[count]
    return Model([main.finish(results[:1]), goes_on, step])


def render(dot):
    """What Graphviz draws: each box's facts and colour by its id, and the edges as pairs of ids."""
    drawn = subprocess.run(["dot", "-Tjson"], input=dot, capture_output=True, encoding="utf-8", check=True)
    assert drawn.stderr == ""
    graph, boxes = json.loads(drawn.stdout), {}
    for box in graph["objects"]:
        lines = [step["text"] for step in box["_ldraw_"] if step["op"] == "T"]
        boxes[box["_gvid"]] = dict(line.split(" : ", 1) for line in lines[1:]) | {"colour": box["fillcolor"]}
    return boxes, [(edge["tail"], edge["head"]) for edge in graph.get("edges", ())]
