"""Plug-ins that run real serving engines on kvcore."""
