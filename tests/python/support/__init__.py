"""What the tests of several features share. The tests themselves are in the folders beside this.

Inputs: batches, sets, mixed_sets, layouts and caches, and for Hypothesis drawing and drawn_batches.
Expected results: reference, rules, packing and bounds, which checks and updates compare against.
Frameworks: targets, torch_models, gradient_uses and jax_calls.
Processes and their limits: programs, forks, memory, ranks, sharded and jax_devices.
Files that a release has stored: stored_modules and stored_training.
The C++ vector type: vec.
"""
