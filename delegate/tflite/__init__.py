"""The C boundary: the loader, TfLite's declarations, its context, and the native invoke."""
