"""Tensor operations in any layout, emitted as TfLite operators. All the parsers translate through these.

`value` defines the operands; `movement`, `arithmetic`, `layers`, `pooling` and `resampling` the operations;
`fusion` tidies the finished graph. Layers take their channels last; `channels_first` adapts them.
"""
