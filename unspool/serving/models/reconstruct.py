"""The Python models among the steps of the `reconstruct` ensemble."""

from unspool.common.heap import reuse_heap
from unspool.serving.handlers import reconstruct
from unspool.serving.handlers.handler import Handler
from unspool.serving.models.base import Model


class Validate(Model):
    def load(self) -> Handler:
        reuse_heap()  # The stub copies the file to the heap on its way in, and again on its way out.
        return reconstruct.Validate()


class Encode(Model):
    takes_files = False

    def load(self) -> Handler:
        from unspool.serving.models.codec import load_codec, load_encoder  # which `Validate` has no use for

        rows = self.parameter("canvas_rows")
        return reconstruct.Encode(load_encoder(self), load_codec(self), int(rows) if rows else None)


class Assemble(Model):
    takes_files = False

    def load(self) -> Handler:
        from unspool.serving.models.codec import load_decoder

        return reconstruct.Assemble(load_decoder(self))
