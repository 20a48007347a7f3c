"""The part of the GraphDef format that a frozen graph uses."""

from litekiln.graph.tensor import DType
from litekiln.parsers.messages import message_class

_TYPE_NAMES = """
INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16 QINT16
QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E4M3FNUZ
FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2
"""
TYPE_NUMBERS = {
    f"DT_{name}{suffix}": number + offset
    for suffix, offset in (("", 0), ("_REF", 100))
    for number, name in enumerate(_TYPE_NAMES.split())
}

# Each supported type, and the field in which a tensor lists such values.
TYPES = {
    TYPE_NUMBERS["DT_FLOAT"]: (DType.FLOAT32, "float_val"),
    TYPE_NUMBERS["DT_DOUBLE"]: (DType.FLOAT64, "double_val"),
    TYPE_NUMBERS["DT_HALF"]: (DType.FLOAT16, "half_val"),
    TYPE_NUMBERS["DT_INT8"]: (DType.INT8, "int_val"),
    TYPE_NUMBERS["DT_UINT8"]: (DType.UINT8, "int_val"),
    TYPE_NUMBERS["DT_INT16"]: (DType.INT16, "int_val"),
    TYPE_NUMBERS["DT_INT32"]: (DType.INT32, "int_val"),
    TYPE_NUMBERS["DT_INT64"]: (DType.INT64, "int64_val"),
    TYPE_NUMBERS["DT_BOOL"]: (DType.BOOL, "bool_val"),
}

_MESSAGES = {
    "GraphDef": "node=1:NodeDef*",
    "NodeDef": "name=1:string op=2:string input=3:string* attr=5:Attribute*",
    "Attribute": "key=1:string value=2:AttrValue",
    "AttrValue": """
        list=1:List s=2:bytes i=3:int64 f=4:float b=5:bool type=6:DataType shape=7:Shape tensor=8:Tensor
    """,
    "List": "s=2:bytes* i=3:int64* f=4:float* b=5:bool* type=6:DataType*",
    "Shape": "dim=2:Axis* unknown_rank=3:bool",
    "Axis": "size=1:int64",
    "Tensor": """
        dtype=1:DataType tensor_shape=2:Shape tensor_content=4:bytes float_val=5:float* double_val=6:double*
        int_val=7:int32* int64_val=10:int64* bool_val=11:bool* half_val=13:int32*
    """,
}

GraphDef = message_class("GraphDef", _MESSAGES, {"DataType": TYPE_NUMBERS})
