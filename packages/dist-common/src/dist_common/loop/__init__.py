"""`fit`, `evaluate`, `predict` and their one-batch forms, for a bound model."""

from ._bound_model import BoundModel
from ._calls import evaluate, predict, predict_on_batch, test_on_batch, train_on_batch
from ._fit import fit
from ._locks import ModelLock
from ._ray_results import default_checkpoint_dir
