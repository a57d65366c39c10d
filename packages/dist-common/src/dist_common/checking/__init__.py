"""`keras-dist check`: a script's first steps on one device and on several, compared."""

from ._comparison import Comparison
from ._runs import Run, check, enter

__all__ = ["Comparison", "Run", "check", "enter"]
