"""What is kept of each sample's run: dumps, the comparison and the accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from neurun import TensorInfo
from nnpackage_run.errors import FileError
from nnpackage_run.files import write_file
from nnpackage_run.run.options import Options
from nnpackage_run.tensors.data_set import DataSet
from nnpackage_run.tensors.files import check_capacity, write_samples
from nnpackage_run.tensors.inputs import raw_paths
from nnpackage_run.terminal import notify

if TYPE_CHECKING:
    from nnpackage_run.tensors.compare import OutputComparison
    from nnpackage_run.tensors.labels import Accuracy


class Dump:
    def __init__(self, path: str | None, raw_prefix: str | None, samples: int) -> None:
        self._path, self._raw_prefix, self._count = path, raw_prefix, samples
        self._samples: list[list[np.ndarray]] = []

    def destinations(self, tensors: int) -> list[str | None]:
        """The files that it will write, if each sample has so many tensors."""
        check_capacity(self._path, self._count * tensors)
        return [self._path, *self._raw_paths(tensors)]

    def _raw_paths(self, tensors: int) -> list[str]:
        prefixes = [self._raw_prefix] if self._count == 1 else raw_paths(self._raw_prefix, self._count)
        return [path for prefix in prefixes for path in raw_paths(prefix, tensors)]

    def add(self, arrays: list[np.ndarray]) -> None:
        if self._raw_prefix and any(array.dtype.kind == "O" for array in arrays):
            raise FileError("a raw file cannot hold strings", "dump to HDF5")
        if self._path or self._raw_prefix:
            self._samples.append(arrays)

    def write(self) -> None:
        if self._path:
            write_samples(self._path, self._samples)
        if self._raw_prefix:
            arrays = (array for sample in self._samples for array in sample)
            for path, array in zip(self._raw_paths(len(self._samples[0])), arrays, strict=True):
                write_file(path, array.tobytes())
                notify(f"{path} is generated.")


class Results:
    """It reads the goldens and the labels at once, so that a fault in them shows before any work."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._names = options.samples.names if options.samples else [""]
        self.inputs = Dump(options.dump_input, options.dump_input_raw, len(self._names))
        self.outputs = Dump(options.dump, options.dump_raw, len(self._names))
        self.sources = [options.labels]
        self._comparisons: list[OutputComparison] = []
        self.accuracy: Accuracy | None = None
        if options.expect:
            goldens = DataSet(options.expect)
            goldens.require_count(len(self._names), options.load or "a run without --load")
            self._expected = goldens.tensor_files()
            self.sources += goldens.paths
        if options.labels:
            from nnpackage_run.tensors import labels

            self.accuracy = labels.Accuracy(options.labels, self._names)

    def add(self, inputs: list[np.ndarray], outputs: list[np.ndarray], infos: Sequence[TensorInfo]) -> None:
        self.inputs.add(inputs)
        self.outputs.add(outputs)
        if self.accuracy:
            self.accuracy.add(outputs[0] if outputs else np.empty(0))
        if (options := self._options).expect:
            from nnpackage_run.tensors.compare import Tolerance, compare_outputs

            tolerance = Tolerance(options.atol, options.rtol, options.steps, options.top_k)
            self._comparisons.append(compare_outputs(outputs, infos, next(self._expected), tolerance))

    def comparison(self) -> OutputComparison | None:
        if not self._comparisons:
            return None
        from nnpackage_run.tensors.compare import join_samples

        return join_samples(self._comparisons, self._names)
