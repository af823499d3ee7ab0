"""Resource variables and hash tables.

Linking resolves their handles and turns their contents into ordinary tensors, so variables need no code
here. A table becomes two tensors, its sorted keys and their values, which replace the handle.
"""

from __future__ import annotations

import numpy as np

from neurun.ir.graph import Node
from neurun.ir.tensor import I64, Shape
from neurun.ops.base.operator import Operator, option, require


class Resource(Operator, resource=True):
    pass


class VarHandle(Resource, name="VAR_HANDLE", code=142, tag=111, inputs=0):
    container: str = option(0, "str", default="")
    shared_name: str = option(1, "str", default="")


class ReadVariable(Resource, name="READ_VARIABLE", code=143, tag=112):
    pass


class AssignVariable(Resource, name="ASSIGN_VARIABLE", code=144, tag=113, inputs=2, outputs=0):
    pass


class Hashtable(Resource, name="HASHTABLE", code=136, tag=107, inputs=0):
    table_id: int = option(0, "int32", default=0)
    key_dtype: int = option(1, "int8", default=0)
    value_dtype: int = option(2, "int8", default=0)


class HashtableFind(Resource, name="HASHTABLE_FIND", code=137, tag=108, inputs=3):
    pass


class HashtableImport(Resource, name="HASHTABLE_IMPORT", code=138, tag=109, inputs=3, outputs=0):
    pass


class HashtableSize(Resource, name="HASHTABLE_SIZE", code=139, tag=110):
    pass


class LinkedFind(HashtableFind, inputs=4):
    def infer(self, node: Node) -> list[Shape]:
        keys, values, wanted, default = node.inputs
        require(wanted.dtype == keys.dtype, f"the table's keys are {keys.dtype}, not {wanted.dtype}")
        require(default.dtype == node.output.dtype == values.dtype, f"the table's values are {values.dtype}")
        require(default.size > 0, "the default value is empty")
        return [wanted.shape]

    def reference(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        keys, values, wanted, default = (array.ravel() for array in arrays)
        found = default[:1].repeat(wanted.size)
        if keys.size:
            places = np.searchsorted(keys, wanted).clip(max=keys.size - 1)
            found = np.where(keys[places] == wanted, values[places], found)
        return found.reshape(node.output.shape)


class LinkedImport(HashtableImport, inputs=4, outputs=2):
    """Only the first import into a table counts, and within it the first entry for each key."""

    def infer(self, node: Node) -> list[Shape]:
        old_keys, old_values, keys, values = node.inputs
        require(keys.shape == values.shape, "the keys and the values differ in shape")
        require(
            (keys.dtype, values.dtype) == (old_keys.dtype, old_values.dtype),
            f"the table maps {old_keys.dtype} to {old_values.dtype}",
        )
        return [(old_keys.size or np.unique(keys.value).size,)] * 2

    def reference(self, node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
        old_keys, old_values, keys, values = arrays
        if old_keys.size:
            return [old_keys, old_values]
        distinct, first = np.unique(keys, return_index=True)
        return [distinct, values.ravel()[first]]


class LinkedSize(HashtableSize, inputs=2):
    def infer(self, node: Node) -> list[Shape]:
        require(node.output.dtype == I64, "the output must be int64")
        return [(1,)]

    def reference(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return np.array([arrays[0].size], I64)
