"""Saves the progress of `fit`, and takes it up again in a later run."""
