"""What the server's models do: files and options in, arrays out.

Nothing here knows Triton, so a handler can be called and tested in any process. `unspool.serving.models` adapts each
one to Triton's Python backend.
"""
