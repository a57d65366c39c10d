"""Private names of Keras and KerasHub.

integration_tests/test_keras_contract.py reads this folder and names what a Keras release moved.
"""

from . import _parts as parts
from . import _saving as saving

__all__ = ["parts", "saving"]
