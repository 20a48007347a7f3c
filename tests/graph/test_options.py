import struct
import subprocess
import sys

import pytest
from ai_edge_litert import schema_py_generated as schema

from litekiln.graph import DType
from litekiln.graph.builtins import BUILTIN_NAMES, builtin_name, builtin_number
from litekiln.graph.errors import InvalidArgumentError, UnsupportedError
from litekiln.graph.options import (
    decode_builtin_options,
    decode_custom_options,
    encode_custom_options,
    with_defaults,
)
from litekiln.graph.specs import SPECS


def decode(code, version, form, *values):
    return decode_builtin_options(code, version, lambda size: struct.pack(form, *values)[:size])


def test_builtin_names_are_the_schema_s():
    assert [getattr(schema.BuiltinOperator, name) for name in BUILTIN_NAMES] == list(
        range(len(BUILTIN_NAMES))
    )
    assert (builtin_name(3), builtin_name(999), builtin_number("BUILTIN_999")) == (
        "CONV_2D",
        "BUILTIN_999",
        999,
    )


@pytest.mark.parametrize(
    ("code", "version", "stored", "changed"),
    [
        (
            "CONV_2D",
            8,
            ("7i", 2, 2, 3, 3, 4, 5, 2),
            {"padding": "VALID", "stride_w": 2, "stride_h": 3, "fused_activation_function": "RELU6"}
            | {"dilation_w_factor": 4, "dilation_h_factor": 5, "quantized_bias_type": DType.INT32},
        ),
        ("CONV_2D", 3, ("7i", 1, 1, 1, 0, 1, 1, 0x5EED), {}),  # junk past an old runtime's struct
        (
            "CONV_3D",
            1,
            ("8i", 1, 2, 1, 3, 1, 1, 4, 0),
            {"stride_w": 2, "stride_d": 3, "dilation_d_factor": 4},
        ),
        ("FULLY_CONNECTED", 9, ("ii??i", 0, 0, False, True, 1), {"asymmetric_quantize_inputs": True}),
        ("RESHAPE", 1, ("9i", 4, -1, *[7] * 6, 2), {"new_shape": (4, -1)}),
        ("MIRROR_PAD", 1, ("i", 2), {"mode": "SYMMETRIC"}),
        ("STRIDED_SLICE", 8, ("5i?", 0, 0, 0, 0, 3, True), {"shrink_axis_mask": 3, "offset": True}),
        ("ARG_MAX", 1, ("i", 4), {"output_type": DType.INT64}),
        ("WHILE", 1, ("2i", 1, 2), {"cond_subgraph_index": 1, "body_subgraph_index": 2}),
        ("SOFTMAX", 1, ("f", 0.5), {"beta": 0.5}),
    ],
)
def test_c_structs(code, version, stored, changed):
    assert decode(code, version, *stored) == with_defaults(code, changed)


def test_a_null_struct_gives_the_defaults():
    assert decode_builtin_options("GATHER", 1, None) == {"axis": 0, "batch_dims": 0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("MAX_POOL_2D", 1, "6i", *[0] * 6), "padding is none of SAME, VALID"),
        (("MUL", 1, "i", 9), "fused_activation_function is none of"),
        (("MUL", 99, "i", 0), "version 99 of MUL"),
        (("SQUEEZE", 1, "9i", *[9] * 9), "has 9 entries"),
        (("TRANSPOSE_CONV", 3, "5i", 1, 1, 1, 1, 0), "needs operator version 4"),
    ],
)
def test_what_is_not_understood_is_refused(arguments, message):
    with pytest.raises(UnsupportedError, match=message):
        decode(*arguments)


@pytest.mark.parametrize("name", [name for name, spec in SPECS.items() if spec.is_custom])
def test_custom_options_round_trip(name):
    sizes = [key for key, value in with_defaults(name, {}).items() if value == 1]
    options = with_defaults(name, {"padding": "VALID"} | {key: size for size, key in enumerate(sizes, 2)})
    assert decode_custom_options(name, encode_custom_options(name, options)) == options
    for data in (b"", b"\xff" * 40):
        with pytest.raises(UnsupportedError):
            decode_custom_options(name, data)


@pytest.mark.parametrize(
    ("options", "message"), [({"stride": 2}, "no option 'stride'"), ({"padding": 0}, "SAME, VALID")]
)
def test_bad_options_list_what_is_valid(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        with_defaults("CONV_2D", options)


def test_the_start_up_path_imports_no_schema():
    script = "import sys, litekiln.graph.options, litekiln.graph.shapes; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"flatbuffers", "ai_edge_litert"} & set(loaded.split())
