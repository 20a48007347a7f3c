"""ONNX: `reader` opens a model, and the other modules translate its operators, one family each."""
