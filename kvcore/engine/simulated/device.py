"""A device's figures, from a built-in or a user's TOML file."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

from kvcore.engine.profile_file import ProfileError, hint, read_profile, shown

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_BUILT_IN = Path(__file__).with_name("devices")
# The upper limits catch a figure in the wrong unit, such as bytes or percent.
_RANGES = {
    "memory_gib": (1e-6, 1e6),
    "bandwidth_gb_per_s": (1e-6, 1e7),
    "tflops": (1e-6, 1e6),
    "link_gb_per_s": (1e-6, 1e7),
    "link_latency_us": (0, 1e6),
    "host_gb_per_s": (1e-6, 1e7),
    "host_latency_us": (0, 1e6),
    "disk_read_gb_per_s": (1e-6, 1e7),
    "disk_write_gb_per_s": (1e-6, 1e7),
    "disk_latency_us": (0, 1e6),
    "memory_share": (0.001, 1),
    "compute_efficiency": (0.001, 1),
    "bandwidth_efficiency": (0.001, 1),
    "step_overhead_ms": (0, 1e6),
}
_STACK_RANGES = {
    "compute_gib": (1e-6, 1e6),
    "pim_gb_per_s": (1e-6, 1e7),
    "pim_ops_per_byte": (1e-6, 1e6),
    "dma_gb_per_s": (1e-6, 1e7),
    "stack_latency_us": (0, 1e6),
    "replica_share": (0, 1),
    "pim_pj_per_bit": (0, 1e3),
    "dma_pj_per_bit": (0, 1e3),
    "gpu_pj_per_bit": (0, 1e3),
    "link_pj_per_bit": (0, 1e3),
    "mac_pj": (0, 1e3),
}
_MESH_RANGES = {
    "cube_gib": (1e-6, 1e6),
    "cube_gb_per_s": (1e-6, 1e7),
    "cube_tflops": (1e-6, 1e6),
    "cube_watts": (0, 1e6),
    "gpu_watts": (0, 1e6),
    "mesh_gb_per_s": (1e-6, 1e7),
    "hop_ns": (0, 1e6),
}
_MAX_MESH_SIDE = 16
_MAY_BE_ABSENT = ("link_gb_per_s", "dma_gb_per_s")
_MAX_STACKS = 64
MAX_DEVICES = 1024
STACK_POLICIES = ("placement", "eviction", "replication", "quantization")


@dataclass(frozen=True, kw_only=True)
class Device:
    """`devices` equal devices in tensor parallelism. Each figure but the disk's is for one.

    The fields are the keys of the TOML file. The defaults are assumptions, not measurements.

    Attributes:
        tflops: Peak dense 16-bit arithmetic.
        link_gb_per_s: To the other devices, in one direction. Only several devices need it.
        link_latency_us: The fixed cost of an all-reduce.
        host_gb_per_s: Peak, to host memory, in one direction. `bandwidth_efficiency` applies.
        disk_read_gb_per_s, disk_write_gb_per_s: Sustained, of the disk that all devices share.
        host_latency_us, disk_latency_us: The fixed cost of a transfer.
        memory_share: For weights and KV. The rest is for activations and the runtime.
        compute_efficiency, bandwidth_efficiency: The share of the peak that kernels reach.
        step_overhead_ms: The fixed cost of a step: scheduling, launches and sampling.
    """

    name: str
    memory_gib: float
    bandwidth_gb_per_s: float
    tflops: float
    devices: int = 1
    link_gb_per_s: float | None = None
    link_latency_us: float = 10.0
    host_gb_per_s: float = 63.0
    host_latency_us: float = 10.0
    disk_read_gb_per_s: float = 7.0
    disk_write_gb_per_s: float = 5.0
    disk_latency_us: float = 100.0
    memory_share: float = 0.9
    compute_efficiency: float = 0.6
    bandwidth_efficiency: float = 0.8
    step_overhead_ms: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise ProfileError(f"name is {shown(self.name)} but must be text in quotes")
        _check_whole("devices", self.devices, 1, MAX_DEVICES)
        if self.devices > 1 and self.link_gb_per_s is None:
            raise ProfileError(f"{self.devices} devices need link_gb_per_s; add it to the profile")
        for key, (least, most) in _RANGES.items():
            _check_number(key, getattr(self, key), least, most)

    def __str__(self) -> str:
        return self.name if self.devices == 1 else f"{self.devices} x {self.name}"


@dataclass(frozen=True, kw_only=True)
class StackedDevice(Device):
    """A device whose memory stacks can compute attention. A profile with `stacks` is one.

    `memory_gib` and `bandwidth_gb_per_s` are of all its stacks together.

    Attributes:
        plain_stacks: Those that do not compute, and have all the dense memory. With 0, every
            stack has both kinds of layer.
        compute_gib: The part of `memory_gib` that computes.
        pim_gb_per_s: From one stack's banks to its own arithmetic.
        pim_ops_per_byte: What that arithmetic can do with each byte as it passes.
        dma_gb_per_s: Between the layers of one stack. Without it, blocks go through the GPU.
        stack_latency_us: The fixed cost of a transfer.
        remote_in_place: Does a query go to its blocks in other stacks, instead of they to it?
        policies: Those of `STACK_POLICIES` that its runtime has.
        replica_share: The most of the pool that replicas may take.
        pim_pj_per_bit, dma_pj_per_bit, gpu_pj_per_bit: From a cell to the bank's arithmetic, to
            the base die, and to the GPU.
        link_pj_per_bit, mac_pj: Between devices, and for a multiply-add anywhere.
    """

    stacks: int
    plain_stacks: int = 0
    compute_gib: float
    pim_gb_per_s: float
    pim_ops_per_byte: float = 1.0
    dma_gb_per_s: float | None = None
    stack_latency_us: float = 1.0
    remote_in_place: bool = False
    policies: tuple[str, ...] = ()
    replica_share: float = 0.05
    pim_pj_per_bit: float = 0.55
    dma_pj_per_bit: float = 3.29
    gpu_pj_per_bit: float = 3.59
    link_pj_per_bit: float = 1.3
    mac_pj: float = 0.32

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_whole("stacks", self.stacks, 1, _MAX_STACKS)
        _check_whole("plain_stacks", self.plain_stacks, 0, self.stacks - 1)
        for key, (least, most) in _STACK_RANGES.items():
            _check_number(key, getattr(self, key), least, most)
        if self.compute_gib > self.memory_gib:
            raise ProfileError(
                f"compute_gib is {self.compute_gib:g} but is a part of memory_gib, which is "
                f"{self.memory_gib:g}"
            )
        if self.plain_stacks and self.dma_gb_per_s is not None:
            raise ProfileError(
                "dma_gb_per_s is for stacks with both kinds of layer; drop it or plain_stacks"
            )
        if not isinstance(self.remote_in_place, bool):
            raise ProfileError(
                f"remote_in_place is {shown(self.remote_in_place)} but must be true or false"
            )
        check_policies(self.policies)
        object.__setattr__(self, "policies", tuple(self.policies))

    @property
    def compute_stacks(self) -> int:
        return self.stacks - self.plain_stacks

    @property
    def stack_gb_per_s(self) -> float:
        """Between one stack and the GPU."""
        return self.bandwidth_gb_per_s / self.stacks


@dataclass(frozen=True, kw_only=True)
class MeshDevice(Device):
    """GPUs beside one square mesh of memory cubes that compute. A profile with `mesh_side` is one.

    Attributes:
        cube_tflops: A cube's peak 8-bit arithmetic.
        cube_watts, gpu_watts: What one draws while it has work.
        mesh_gb_per_s, hop_ns: Between two neighbours, in one direction.
        reordered: Does the output projection come before the parts are gathered?
    """

    mesh_side: int
    cube_gib: float
    cube_gb_per_s: float
    cube_tflops: float
    cube_watts: float
    gpu_watts: float
    mesh_gb_per_s: float
    hop_ns: float
    reordered: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_whole("mesh_side", self.mesh_side, 1, _MAX_MESH_SIDE)
        for key, (least, most) in _MESH_RANGES.items():
            _check_number(key, getattr(self, key), least, most)
        if not isinstance(self.reordered, bool):
            raise ProfileError(f"reordered is {shown(self.reordered)} but must be true or false")

    @property
    def cubes(self) -> int:
        return self.mesh_side**2


def check_policies(names: object) -> None:
    if (
        isinstance(names, str)
        or not isinstance(names, Collection)
        or any(name not in STACK_POLICIES for name in names)
    ):
        raise ProfileError(
            f"the policies are {shown(names)} but must be a list of some of "
            f"{', '.join(STACK_POLICIES)}"
        )


def _check_whole(key: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ProfileError(
            f"{key} is {shown(value)} but must be a whole number from {least} to {most}"
        )


def _check_number(key: str, value: object, least: float, most: float) -> None:
    if value is None and key in _MAY_BE_ABSENT:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise ProfileError(
            f"{key} is {shown(value)} but must be a plain number from {least:g} to {most:g}"
        )


def device_names() -> list[str]:
    """The built-in devices."""
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_device(device: str | os.PathLike[str]) -> Device:
    """A built-in device, or the one that a TOML file describes."""
    path, names = os.fspath(device), device_names()
    if path.lower() in names:
        path = str(_BUILT_IN / f"{path.lower()}.toml")
    elif not os.path.exists(path):
        raise ProfileError(
            f"unknown hardware {path!r}{hint(path, names)}; give the path of a TOML profile, or "
            f"one of {', '.join(names)}"
        )
    try:
        return _parse(read_profile(path), Path(path).stem)
    except ProfileError as error:
        raise ProfileError(f"{path}: {error}") from None


def _parse(text: str, name: str) -> Device:
    try:
        entries = {"name": name, **tomllib.loads(text)}
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"is not TOML ({error}); write lines like memory_gib = 80") from None
    kinds = {"stacks": StackedDevice, "mesh_side": MeshDevice}
    mark = next((key for key in kinds if key in entries), "")
    kind: type[Device] = kinds.get(mark, Device)
    keys = [field.name for field in fields(kind)]
    for key, value in entries.items():
        if isinstance(value, dict):
            raise ProfileError(f"a profile has no tables; remove the line [{key}]")
        if key not in keys and key in (field.name for field in fields(StackedDevice)):
            raise ProfileError(f"{key} is for memory that computes; add stacks, or drop it")
        if key not in keys:
            raise ProfileError(
                f"unknown key {shown(key)}{hint(key, keys)}; the keys are {', '.join(keys)}"
            )
    required = (field.name for field in fields(kind) if field.default is MISSING)
    if missing := [key for key in required if key not in entries]:
        which = "every profile" if kind is Device else f"a profile with {mark}"
        raise ProfileError(f"add {' and '.join(missing)}, which {which} needs")
    return kind(**entries)
