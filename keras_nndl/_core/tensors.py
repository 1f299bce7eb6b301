"""Names for what the backends hold."""

from typing import Any, NamedTuple

Tensor = Any
Variable = Any


class Rows(NamedTuple):
    """The gradient of some rows of a table. Padding has the index −1 and values of 0."""

    indices: Tensor
    values: Tensor
