"""Steps on `(chains, K)` tensors. Nothing here has heard of a network."""
