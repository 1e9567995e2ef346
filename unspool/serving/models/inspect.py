"""The `inspect` model."""

from unspool.serving.handlers import inspect
from unspool.serving.handlers.handler import Handler
from unspool.serving.models.base import Model


class Inspect(Model):
    def load(self) -> Handler:
        return inspect.Inspect()
