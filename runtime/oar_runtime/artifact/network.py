"""A TensorRT network as it was read back at build time: plain data, which needs no TensorRT to use."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

Node = dict[str, Any]


@dataclass(frozen=True)
class Network:
    """A network's nodes in running order, each with `op`, `inputs` (earlier nodes), `dtype`, `shape` and settings.

    The first nodes are the inputs. TensorRT knows the i-th as `in<i>`, and the i-th output as `out<i>`.
    A dynamic dimension is -1, and a dynamic input has a `profile` of its min, opt and max rows.
    """

    nodes: list[Node]
    outputs: list[int]
    arrays: dict[str, np.ndarray]  # constants, which nodes name

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node["op"] == "input"]

    def lookups(self) -> dict[int, list[Node]]:
        """The inputs that are only ever indexed, with the nodes that index them."""
        found: dict[int, list[Node]] = {index: [] for index in range(len(self.inputs))}
        for node in self.nodes:
            for place, source in enumerate(node["inputs"]):
                if source in found and node["op"] == "gather" and place == 0:
                    found[source].append(node)
                else:
                    found.pop(source, None)
        return found

    def matrices(self) -> set[int]:
        """The inputs that are a matmul's second operand, as they are or after widening and reshaping."""
        found = set()
        for node in (node for node in self.nodes if node["op"] == "matmul"):
            source = node["inputs"][1]
            while self.nodes[source]["op"] in ("cast", "dequantize", "elementwise", "shuffle"):
                source = self.nodes[source]["inputs"][0]
            found.add(source)
        return found & set(range(len(self.inputs)))

    def to_bytes(self) -> bytes:
        """A safetensors file, with the nodes as JSON in its metadata."""
        text = json.dumps({"nodes": self.nodes, "outputs": self.outputs}, separators=(",", ":"))
        return safetensors.numpy.save(self.arrays, {"network": text})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Network":
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return cls(**json.loads(header["__metadata__"]["network"]), arrays=safetensors.numpy.load(data))

    def digest(self) -> str:
        """A hash that is equal for identical networks, which therefore share one plan."""
        return hashlib.sha256(self.to_bytes()).hexdigest()[:16]
