"""Particles that move between ranks."""
