"""Particles on a mesh: their B-spline clouds are deposited on a padded block, or weigh its values."""
