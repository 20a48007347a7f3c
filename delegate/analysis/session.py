"""A model's entry point, and an interpreter that runs it with or without the delegate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate

from litekiln import library_path
from litekiln.analysis.noise import noise
from litekiln.analysis.subgraphs import Subgraph
from litekiln.graph.errors import ExecutionError, InvalidArgumentError
from litekiln.graph.model import Graph, Model, Signature, Tensor
from litekiln.graph.reader import read_model
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.lowering.registry import DEFINITIONS, is_user_defined
from litekiln.operators import control_flow
from litekiln.partitioning.claim import Claim
from litekiln.plugin import observe

DelegateOptions = Mapping[str, Any]
NOT_NUMBERS = (DType.STRING, DType.OTHER, DType.RESOURCE)


@contextlib.contextmanager
def runtime_errors(action: str) -> Iterator[None]:
    """TfLite raises plain built-in exceptions."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ExecutionError(f"cannot {action}: {error}") from error


@dataclass(frozen=True, eq=False)
class Subject:
    """A .tflite model, the signature to run (by default its first subgraph), and new shapes for inputs."""

    content: bytes
    signature: str | None = None
    resized: Mapping[int, Shape] = field(default_factory=dict)  # by the input's position

    @cached_property
    def model(self) -> Model:
        return read_model(self.content)

    @cached_property
    def entry(self) -> Signature:
        signatures = self.model.signatures
        if self.signature is None:
            return next((each for each in signatures if not each.subgraph), Signature("", 0, {}, {}))
        for signature in signatures:
            if signature.key == self.signature:
                return signature
        keys = ", ".join(repr(signature.key) for signature in signatures) or "none"
        raise InvalidArgumentError(f"there is no signature {self.signature!r}; the model has {keys}")

    @property
    def graph(self) -> Graph:
        return self.model.subgraphs[self.entry.subgraph]

    @property
    def inputs(self) -> list[Tensor]:
        return [self.graph.tensors[index] for index in self.graph.inputs]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.graph.tensors[index] for index in self.graph.outputs]

    @property
    def input_shapes(self) -> list[Shape]:
        return [self.resized.get(place, tensor.info.shape) for place, tensor in enumerate(self.inputs)]

    def name(self, tensor: int) -> str:
        """The signature's name for it, if there is one."""
        for name, index in (*self.entry.inputs.items(), *self.entry.outputs.items()):
            if index == tensor:
                return name
        return self.graph.tensors[tensor].name

    def input_position(self, name: str) -> int:
        """`name` is the signature's or the tensor's own."""
        for position, index in enumerate(self.graph.inputs):
            if name in (self.name(index), self.graph.tensors[index].name):
                return position
        names = ", ".join(repr(self.name(index)) for index in self.graph.inputs)
        raise InvalidArgumentError(f"there is no input {name!r}; the model has {names}")

    def random_inputs(self) -> list[Array]:
        arrays = []
        for position, (index, shape) in enumerate(zip(self.graph.inputs, self.input_shapes, strict=True)):
            dtype = self.graph.tensors[index].info.dtype
            if dtype in NOT_NUMBERS:
                name = self.name(index)
                raise InvalidArgumentError(f"input {name!r} is of type {dtype}, so it needs a file of values")
            arrays.append(noise(dtype, shape, seed=position))
        return arrays


def stock_options(subject: Subject, is_reference: bool = False) -> dict[str, str] | None:
    """The options with which the delegate runs only user-defined operators; None if there are none.

    That is the nearest thing to stock TfLite that can run such a model.
    """
    if not any(
        is_user_defined(operator) for graph in subject.model.subgraphs for operator in graph.operators
    ):
        return None
    return {
        "backends": "CpuRef" if is_reference else "CpuAcc",
        "exclude-operators": ",".join(name for name, (spec, _) in DEFINITIONS.items() if not spec.is_custom),
        "disable-tflite-runtime-fallback": "false",
    }


class Session:
    """With `options` of None it is stock TfLite. `is_reference` chooses TfLite's reference kernels."""

    def __init__(
        self,
        subject: Subject,
        options: DelegateOptions | None,
        threads: int = 1,
        *,
        is_reference: bool = False,
        is_timed: bool = False,
    ) -> None:
        self.subject = subject
        entry = subject.entry  # first, since the reader explains a bad file better than TfLite does
        if options is None:
            options = stock_options(subject, is_reference)
        with runtime_errors("load the model"), observe(is_timed) as self.observation:
            self.interpreter = Interpreter(
                model_content=subject.content,
                experimental_delegates=[] if options is None else [load_delegate(library_path(), options)],
                num_threads=threads,
                experimental_op_resolver_type=OpResolverType["BUILTIN_REF" if is_reference else "AUTO"],
            )
        self._entry = Subgraph(self.interpreter, entry.subgraph)
        self._is_allocated = False
        self.invoke = self._entry.invoke  # again, on the same inputs

    def allocate(self, subgraph: int | None = None) -> None:
        """This compiles. By default it is for the subject's entry point, at the subject's shapes."""
        with runtime_errors("prepare the model"):
            if subgraph is not None and subgraph != self.subject.entry.subgraph:
                Subgraph(self.interpreter, subgraph).allocate()
                return
            for position, shape in self.subject.resized.items():
                self._entry.resize(self.subject.graph.inputs[position], shape)
            self._entry.allocate()
        self._is_allocated = True

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        if not self._is_allocated:
            self.allocate()
        with runtime_errors("run the model"):
            for index, values in zip(self.subject.graph.inputs, inputs, strict=True):
                self._entry.write(index, values)
            self.invoke()
            return [self._entry.read(index) for index in self.subject.graph.outputs]

    def shape(self, subgraph: int, tensor: int) -> Shape:
        return Subgraph(self.interpreter, subgraph).shape(tensor)

    @cached_property
    def claims(self) -> dict[int, Claim]:
        """By subgraph. TfLite offers them in order, but does not say which it passes over."""
        pending = list(self.observation.claims)
        claims = {}
        for number, graph in enumerate(self.subject.model.subgraphs):
            if pending and _wiring(pending[0].graph) == _wiring(graph):
                claims[number] = pending.pop(0)
        return claims


def _wiring(graph: Graph) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Without the operands of control flow, which linking rewrites."""
    return [
        ((), ()) if operator.code in control_flow.OPERATORS else (operator.inputs, operator.outputs)
        for operator in graph.operators
    ]
