"""Input across ranks: whether it differs, why, and what then."""
