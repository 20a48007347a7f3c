"""The operator registry, what a lowering is given, and what operators share."""
