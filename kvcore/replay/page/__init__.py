"""Measurements as one HTML page, with no script and nothing to fetch."""

from kvcore.replay.page.document import render_page

__all__ = ["render_page"]
