"""Caffe: `reader` opens a network and its weights, and `layers` translates them."""
