"""What a model needs of a device, and which tiers a trace needs below it."""

from kvcore.replay.planning.search import cheapest, ladder
from kvcore.replay.planning.sizing import Sizing, size_up
from kvcore.replay.planning.variants import Variant, variants

__all__ = ["Sizing", "Variant", "cheapest", "ladder", "size_up", "variants"]
