"""The sidecar that compresses a document's KV (C²KV), and its training."""

from kvcore.engine.torch.extractor.examples import Example
from kvcore.engine.torch.extractor.extractor import Extractor
from kvcore.engine.torch.extractor.training import Recipe, Training

__all__ = ["Example", "Extractor", "Recipe", "Training"]
