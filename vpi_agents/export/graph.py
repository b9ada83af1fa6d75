"""Builds an ONNX graph one operator at a time."""

from typing import Any

import numpy as np


class Graph:
    """`graph("Add", a, b)` appends a node and returns the name of its output.

    A string operand names a tensor. Arrays and numbers become constants. `onnx` is the imported module.
    """

    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        input_names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        output = output or f"n{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, input_names, [output], **attributes))
        return output

    def cast_to_double(self, tensor: str) -> str:
        """Return `tensor` as float64."""
        return self("Cast", tensor, to=self.onnx.TensorProto.DOUBLE)

    def get_optional_input(self, name: str, default: str) -> str:
        """Return the optional boolean input `name`, or the tensor `default` if it is omitted."""
        helper = self.onnx.helper

        def make_branch(operator: str, source: str) -> Any:
            result = helper.make_tensor_value_info(f"{name}_{operator}", self.onnx.TensorProto.BOOL, None)
            return helper.make_graph([helper.make_node(operator, [source], [result.name])], operator, [], [result])

        return self(
            "If",
            self("OptionalHasElement", name),
            then_branch=make_branch("OptionalGetElement", name),
            else_branch=make_branch("Identity", default),
        )

    def clip(self, tensor: str, low: Any, high: Any) -> str:
        """Return `tensor` clipped to [`low`, `high`], which may be arrays."""
        return self("Min", self("Max", tensor, low), high)

    def _add_constant(self, value: Any) -> str:
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name
