"""The default networks. The settings need them, so this file imports nothing."""

DINO = "dinov2-small"
SCRATCH = "convnet"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LEAST_IMAGE_SIZE = {SCRATCH: 16, DINO: 14}
