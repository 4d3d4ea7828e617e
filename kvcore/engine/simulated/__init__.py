"""A runner that needs no model and no GPU: it advances a clock by what each batch would cost."""

from kvcore.engine.profile_file import ProfileError
from kvcore.engine.simulated.clock import Clock
from kvcore.engine.simulated.device import (
    STACK_POLICIES,
    Device,
    MeshDevice,
    StackedDevice,
    device_names,
    load_device,
)
from kvcore.engine.simulated.hardware import load_hardware, roofline_for
from kvcore.engine.simulated.links import stored_codec
from kvcore.engine.simulated.model_config import load_model, model_from_config
from kvcore.engine.simulated.model_presets import MODEL_PRESETS
from kvcore.engine.simulated.model_shape import ModelShape
from kvcore.engine.simulated.mover import SimulatedMover
from kvcore.engine.simulated.roofline import Roofline
from kvcore.engine.simulated.runner import SimulatedRunner
from kvcore.engine.simulated.stack_roofline import StackRoofline
from kvcore.engine.simulated.usage import Usage

__all__ = [
    "MODEL_PRESETS",
    "STACK_POLICIES",
    "Clock",
    "Device",
    "MeshDevice",
    "ModelShape",
    "ProfileError",
    "Roofline",
    "SimulatedMover",
    "SimulatedRunner",
    "StackRoofline",
    "StackedDevice",
    "Usage",
    "device_names",
    "load_device",
    "load_hardware",
    "load_model",
    "model_from_config",
    "roofline_for",
    "stored_codec",
]
