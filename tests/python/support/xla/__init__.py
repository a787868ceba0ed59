"""Calls and programs for the tests of `cuembed.jax`."""
