"""A module as a pure function of its weights, and the engines that run it."""

from dubito.network.network import Network

__all__ = ["Network"]
