"""One ONNX file that gives a posterior's prediction and its uncertainty."""

from dubito.exporting.exported import Exported, export

__all__ = ["Exported", "export"]
