"""The fused kernel: MLPs, their gradients and the samplers' inner loops, in C."""
