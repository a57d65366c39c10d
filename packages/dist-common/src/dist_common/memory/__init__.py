"""Fits a step into the devices' memory. The backends lend their graphs to the public modules."""

from ._limit import DoesNotFitError
from ._planner import Planner
from ._words import advice, size_text
