"""Importing this registers tilemm's custom call with TensorFlow, which running a SavedModel needs.

A call registers it by itself.
"""

from tilemm.frameworks.tensorflow.internals import internals as _internals

_internals()
