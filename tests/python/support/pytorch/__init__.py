"""Small PyTorch models, and their twins on cuembed."""
