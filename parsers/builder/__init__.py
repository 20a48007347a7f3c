"""Tensor operations in any layout, emitted as TfLite operators. All the parsers translate through these.

`value` defines the operands and `extents` their sizes, which may be free. `draft` is the graph so far, and
`finishing` tidies it. The other modules are families of operations. Layers take their channels last;
`channels_first` adapts them.
"""
