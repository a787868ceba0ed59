"""A lookup and its gradients on real tensors, below autograd."""
