"""A device's figures, from a built-in or a user's TOML file."""

from __future__ import annotations

import os
import sys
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
MAX_DEVICES = 1024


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
        if type(self.devices) is not int or not 1 <= self.devices <= MAX_DEVICES:
            raise ProfileError(
                f"devices is {shown(self.devices)} but must be a whole number from 1 to "
                f"{MAX_DEVICES}"
            )
        if self.devices > 1 and self.link_gb_per_s is None:
            raise ProfileError(f"{self.devices} devices need link_gb_per_s; add it to the profile")
        for key, (least, most) in _RANGES.items():
            value = getattr(self, key)
            if value is None and key == "link_gb_per_s":
                continue
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (is_number and least <= value <= most):
                raise ProfileError(
                    f"{key} is {shown(value)} but must be a plain number from {least:g} to {most:g}"
                )

    def __str__(self) -> str:
        return self.name if self.devices == 1 else f"{self.devices} x {self.name}"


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
    keys = [field.name for field in fields(Device)]
    for key, value in entries.items():
        if isinstance(value, dict):
            raise ProfileError(f"a profile has no tables; remove the line [{key}]")
        if key not in keys:
            raise ProfileError(
                f"unknown key {shown(key)}{hint(key, keys)}; the keys are {', '.join(keys)}"
            )
    required = (field.name for field in fields(Device) if field.default is MISSING)
    if missing := [key for key in required if key not in entries]:
        raise ProfileError(f"add {' and '.join(missing)}, which every profile needs")
    return Device(**entries)
