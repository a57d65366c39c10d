"""What the ranks say to each other on their line, and who may say it."""

from ._offers import Offers

__all__ = ["Offers"]
