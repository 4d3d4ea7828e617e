"""One layer's decode attention on a mesh of memory cubes, as in AMMA."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import kvcore
from kvcore.engine.simulated.device import MeshDevice
from kvcore.engine.simulated.mesh import Mesh
from kvcore.engine.simulated.model_shape import ModelShape

_LOG_SUM_EXP_BYTES = 4


class LayerTime(NamedTuple):
    """In seconds. The parts do not overlap."""

    projections: float
    attention: float
    collectives: float


class MeshAttention:
    """A group of cubes has a part of the KV heads, and each of its cubes a part of the positions.

    Arithmetic is as wide as the model's values, and its rate falls in proportion from 8 bits.
    """

    def __init__(self, model: ModelShape, device: MeshDevice) -> None:
        self.model, self.device = model, device
        heads = math.gcd(model.kv_heads, device.cubes)
        self.stripes = kvcore.Stripes(heads, device.cubes // heads)
        self.mesh = Mesh(device.mesh_side, device.mesh_gb_per_s * 1e9, device.hop_ns / 1e9)
        self._group, self._across = self.mesh.tile(self.stripes.positions)
        self._byte = 1 / (device.cube_gb_per_s * 1e9 * device.bandwidth_efficiency)
        self._mac = 2 * model.value_bytes / (device.cube_tflops * 1e12 * device.compute_efficiency)

    def loads(self, step: kvcore.Step) -> list[int]:
        """The slots that the step's rows of one token attend to, in each cube of a group."""
        decodes = np.diff(step.tables(patch=True).query_start_loc) == 1
        cubes = range(self.stripes.positions)
        return [int(step.tables(domain=cube, patch=True).seq_lens[decodes].sum()) for cube in cubes]

    def layer(self, rows: int, loads: Sequence[float]) -> LayerTime:
        """Every cube has an equal slice of the projections, and all wait for the fullest."""
        model = self.model
        head = model.query_size + model.value_size
        weights = model.hidden_size * (model.heads * head + model.kv_heads * model.kv_head_size)
        weight = max(model.layer_weight_bytes * self._byte, rows * self._mac)
        slot = max(
            model.kv_bytes_per_token / model.layers * self._byte, model.heads * head * self._mac
        )
        return LayerTime(
            weights / self.device.cubes * weight,
            max(loads) * slot / self.stripes.heads,
            self._collectives(rows),
        )

    def _collectives(self, rows: int) -> float:
        model, mesh, group = self.model, self.mesh, self._group
        heads, width = rows * model.heads / self.stripes.heads, model.value_bytes
        parts = heads * (model.value_size * width + _LOG_SUM_EXP_BYTES)
        output = rows * model.hidden_size * width
        queries = mesh.all_gather(group, heads * model.query_size * width)
        if self.device.reordered:
            # A cube projects its slice of the merged heads to a full-length partial sum.
            return queries + mesh.reduce_scatter(group, parts) + mesh.reduce(output)
        # A cube projects all of its group's heads to a slice of the output.
        summed = mesh.all_reduce(self._across, output / self.stripes.positions)
        return queries + mesh.all_reduce(group, parts) + summed + mesh.all_gather(group, output)
