"""Makes samples/eight_ops, a small package with the eight operators that upstream first made switchable.

Its expected outputs come from LiteRT, so the package tests us against an independent runtime.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from neurun.frontend.circle import write_model
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import F32, Tensor
from neurun.ops.base.common import Activation, Padding
from neurun.ops.table import OPERATORS
from nnpackage_run.suite.building import golden_files, manifest_file, write_folder

INPUT_SHAPE = (1, 32, 32, 3)
CHANNELS = 16
EPSILON = 1e-5
SPATIAL_AXES = np.array([1, 2], np.int32)


class Network:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._random = np.random.RandomState(1)  # Unlike a Generator's, its stream never changes.

    def weights(self, *shape: int) -> np.ndarray:
        fan_in = np.prod(shape[1:3]) * 2
        return (self._random.standard_normal(shape) / np.sqrt(fan_in)).astype(F32)

    def add(self, kind: str, *operands: Tensor | np.ndarray, **options: object) -> Tensor:
        index = len(self.nodes)
        inputs = [each if isinstance(each, Tensor) else Tensor.constant(each) for each in operands]
        node = Node(OPERATORS[kind](**options), inputs, [Tensor((), F32, f"{kind.lower()}_{index}")], index)
        (node.output.shape,) = node.op.infer(node)
        self.nodes.append(node)
        return node.output


Normalization = Callable[[Network, Tensor, np.ndarray, np.ndarray], Tensor]


def instance_norm(net: Network, x: Tensor, gamma: np.ndarray, beta: np.ndarray) -> Tensor:
    return net.add("INSTANCE_NORM", x, gamma, beta, epsilon=EPSILON)


def spelled_out_norm(net: Network, x: Tensor, gamma: np.ndarray, beta: np.ndarray) -> Tensor:
    """LiteRT has no INSTANCE_NORM."""
    centred = net.add("SUB", x, net.add("MEAN", x, SPATIAL_AXES, keep_dims=True))
    variance = net.add("MEAN", net.add("SQUARE", centred), SPATIAL_AXES, keep_dims=True)
    deviation = net.add("SQRT", net.add("ADD", variance, np.array([EPSILON], F32)))
    return net.add("ADD", net.add("MUL", net.add("DIV", centred, deviation), gamma), beta)


def build(normalize: Normalization) -> Model:
    net, c = Network(), CHANNELS
    image = Tensor(INPUT_SHAPE, F32, "image")
    plain = {"padding": Padding.SAME, "stride_h": 1, "stride_w": 1}
    halving = plain | {"stride_h": 2, "stride_w": 2}
    pool = halving | {"filter_height": 2, "filter_width": 2}
    relu = {"fused_activation_function": Activation.RELU}

    stem = net.add("CONV_2D", image, net.weights(c, 3, 3, 3), net.weights(c), **plain, **relu)
    x = net.add("MAX_POOL_2D", stem, **pool)
    x = net.add("DEPTHWISE_CONV_2D", x, net.weights(1, 3, 3, c), net.weights(c), depth_multiplier=1, **plain)
    x = normalize(net, x, net.weights(c), net.weights(c))
    x = net.add("CONV_2D", x, net.weights(c, 1, 1, c), net.weights(c), **plain, **relu)
    x = net.add("TRANSPOSE_CONV", np.array(stem.shape, np.int32), net.weights(c, 3, 3, c), x, **halving)
    features = net.add("AVERAGE_POOL_2D", net.add("ADD", x, stem), **pool)
    summary = net.add("MEAN", features, SPATIAL_AXES)
    features.name, summary.name = "features", "summary"
    return Model([Graph([image], [features, summary], net.nodes, "main")])


def run_litert(model: Model, image: np.ndarray) -> list[np.ndarray]:
    interpreter = Interpreter(
        model_content=write_model(model, b"TFL3"), experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def main(folder: str) -> None:
    image = np.random.RandomState(2).standard_normal(INPUT_SHAPE).astype(F32)
    expected = run_litert(build(spelled_out_norm), image)
    files = {
        **manifest_file(["eight_ops.circle"]),
        **golden_files([image], expected, ["image"], ["features", "summary"]),
        "eight_ops.circle": write_model(build(instance_norm)),
    }
    write_folder(folder, files)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else str(Path(__file__).with_name("eight_ops")))
