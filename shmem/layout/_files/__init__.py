"""Saving and loading distributed arrays as `.npy` files."""
