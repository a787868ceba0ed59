"""Classes that the files in data/ name, and that must therefore stay in this module."""

from torch import nn


class LabelledBag(nn.EmbeddingBag):
    """A user's subclass, for `convert`."""

    label = "films"
