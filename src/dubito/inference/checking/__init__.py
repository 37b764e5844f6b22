"""What is asked of a run and of its predictions."""
