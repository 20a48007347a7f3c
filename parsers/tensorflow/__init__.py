"""TensorFlow: `reader` opens a frozen GraphDef, and the other modules translate its operators."""
