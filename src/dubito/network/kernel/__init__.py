"""The fused kernel: MLPs, their gradients and two inner loops, in C."""
