import dist_facade  # noqa: F401  Chooses the backend before Keras is imported.
