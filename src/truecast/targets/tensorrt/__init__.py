"""ONNX files that TensorRT accepts, and where it is installed, their engines."""
