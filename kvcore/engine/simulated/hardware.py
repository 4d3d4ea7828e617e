"""Gives a profile the model of time that suits it."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace

from kvcore.engine.profile_file import ProfileError
from kvcore.engine.simulated.device import (
    Device,
    MeshDevice,
    StackedDevice,
    check_policies,
    load_device,
)
from kvcore.engine.simulated.mesh_roofline import MeshRoofline
from kvcore.engine.simulated.model_shape import ModelShape
from kvcore.engine.simulated.roofline import Roofline
from kvcore.engine.simulated.stack_roofline import StackRoofline


def load_hardware(
    model: ModelShape,
    hardware: str | os.PathLike[str],
    devices: int | None = None,
    without: Collection[str] = (),
) -> Roofline:
    """`devices` replaces the profile's number. `without` switches some of its policies off."""
    device = load_device(hardware)
    if devices is not None:
        device = replace(device, devices=devices)
    check_policies(without)
    policies = device.policies if isinstance(device, StackedDevice) else ()
    if absent := [name for name in without if name not in policies]:
        raise ProfileError(
            f"{device.name} has no {absent[0]} policy to switch off; tokenstack has all four"
        )
    if isinstance(device, StackedDevice):
        device = replace(device, policies=tuple(name for name in policies if name not in without))
    return roofline_for(model, device)


def roofline_for(model: ModelShape, device: Device) -> Roofline:
    if isinstance(device, StackedDevice):
        return StackRoofline(model, device)
    if isinstance(device, MeshDevice):
        return MeshRoofline(model, device)
    return Roofline(model, device)
