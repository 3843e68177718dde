"""The backbones that have names of our own. The settings need them, so this file imports nothing."""

DINO = "dinov2-small"
SCRATCH = "convnet"
