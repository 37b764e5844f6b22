"""Plain parts that know nothing of networks or inference."""
