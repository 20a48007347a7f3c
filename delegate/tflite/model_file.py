"""What a TfLiteContext does not tell, read from the model's flatbuffer."""

from __future__ import annotations

import struct

from flatbuffers import Table

# Where the schema's tables list their fields.
_MODEL_SUBGRAPHS, _MODEL_SIGNATURES = 8, 18
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS, _SUBGRAPH_OPERATORS = 6, 8, 10
_SIGNATURE_SUBGRAPH = 12


class ModelFile:
    """TfLite has built its interpreter from these same fields, so they are sound."""

    def __init__(self, content: memoryview) -> None:
        self._model = Table(content, struct.unpack_from("<I", content)[0])
        self.subgraph_count = _length(self._model, _MODEL_SUBGRAPHS)

    def entry_points(self) -> set[int]:
        """The subgraphs that an application can run: the first, and those of the signatures."""
        numbers = {0}
        for position in range(_length(self._model, _MODEL_SIGNATURES)):
            signature = _table(self._model, _MODEL_SIGNATURES, position)
            if offset := signature.Offset(_SIGNATURE_SUBGRAPH):
                numbers.update(struct.unpack_from("<I", signature.Bytes, signature.Pos + offset))
        return numbers

    def node_count(self, number: int) -> int:
        return _length(_table(self._model, _MODEL_SUBGRAPHS, number), _SUBGRAPH_OPERATORS)

    def ends(self, number: int) -> tuple[list[int], list[int]]:
        """The subgraph's inputs and outputs, in order."""
        subgraph = _table(self._model, _MODEL_SUBGRAPHS, number)
        return _integers(subgraph, _SUBGRAPH_INPUTS), _integers(subgraph, _SUBGRAPH_OUTPUTS)


def _length(table: Table, field: int) -> int:
    offset = table.Offset(field)
    return int(table.VectorLen(offset)) if offset else 0


def _table(table: Table, field: int, position: int) -> Table:
    return Table(table.Bytes, table.Indirect(table.Vector(table.Offset(field)) + 4 * position))


def _integers(table: Table, field: int) -> list[int]:
    count = _length(table, field)
    return (
        list(struct.unpack_from(f"<{count}i", table.Bytes, table.Vector(table.Offset(field))))
        if count
        else []
    )
