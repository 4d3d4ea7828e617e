"""A runner that needs no model and no GPU: it advances a clock by what each batch would cost."""

from kvcore.engine.simulated.clock import Clock
from kvcore.engine.simulated.device import (
    Device,
    MeshDevice,
    StackedDevice,
    load_device,
)
from kvcore.engine.simulated.hardware import load_hardware
from kvcore.engine.simulated.model_config import load_model
from kvcore.engine.simulated.model_shape import ModelShape
from kvcore.engine.simulated.mover import SimulatedMover
from kvcore.engine.simulated.roofline import Roofline
from kvcore.engine.simulated.runner import SimulatedRunner
from kvcore.engine.simulated.stack_roofline import StackRoofline
from kvcore.engine.simulated.usage import Usage

__all__ = [
    "Clock",
    "Device",
    "MeshDevice",
    "ModelShape",
    "Roofline",
    "SimulatedMover",
    "SimulatedRunner",
    "StackRoofline",
    "StackedDevice",
    "Usage",
    "load_device",
    "load_hardware",
    "load_model",
]
