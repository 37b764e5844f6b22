"""This package finds out how a table's rows depend on each other, and chooses its terms."""
