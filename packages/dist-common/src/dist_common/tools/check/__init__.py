"""`keras-dist check`: a script's first steps on one device and on several, compared."""

from ._comparison import Comparison
from ._findings import Run
from ._runs import enter, run_and_compare, run_and_fit
