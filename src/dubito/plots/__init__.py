"""Plots of arrays. Lines differ in dash and marker, so that all can be read without colour."""
