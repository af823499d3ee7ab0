import pytest

from docs import make_operators
from neurun.ir.graph import Node
from neurun.ir.tensor import ABSENT, BOOL
from neurun.ops.base.operator import OperandError
from neurun.ops.table import OPERATORS, check_node
from tests.support.models import tensor


def test_the_page_of_operators_is_current():
    assert make_operators.PAGE.read_text() == make_operators.page(), "run: python docs/make_operators.py"


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "problem"),
    [
        ("GATHER", [tensor()], 1, "it has 1 inputs, and takes 2$"),
        ("RESHAPE", [tensor()] * 3, 1, "takes 1 to 2"),
        ("PACK", [], 1, "takes at least 1"),
        ("RANK", [tensor()], 2, "it has 2 outputs"),
        ("GATHER", [tensor(), ABSENT], 1, "input 1 is missing"),
        ("RFFT2D", [tensor((), BOOL), tensor()], 1, "it takes float32, not bool"),
    ],
)
def test_check_node(name, inputs, outputs, problem):
    with pytest.raises(OperandError, match=problem):
        check_node(Node(OPERATORS[name](), inputs, [tensor()] * outputs))
