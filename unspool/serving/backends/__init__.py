"""Python stand-ins for Triton's native backends, for the `nvidia-pytriton` binary, which has none.

They run the real libraries on the same files and refuse what the native backends refuse, so that a model that works
here works in the official container.
"""

NAMES = ("dali", "onnxruntime", "tensorrt")
