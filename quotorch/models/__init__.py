"""Backbones, the embedder that `train` makes, the cache of features, and export to ONNX."""
