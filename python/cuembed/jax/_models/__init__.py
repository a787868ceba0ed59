"""Whole models: their gradients, their optimizer, and a Flax module."""
