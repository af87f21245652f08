"""Losses, packing, ranks, checkpoints, distillation, and the SFT cold start."""
