"""Saves a `fit`'s progress, and takes it up again. `storage` loads without Keras."""
