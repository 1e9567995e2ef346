"""The blocking client."""

import functools
import os
import time
import warnings
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from unspool_client import connection
from unspool_client.arguments import given, normalization, padded, repeated, row, tensor_output, whole_numbers, word
from unspool_client.copying import bands_last, copies, preparing
from unspool_client.errors import InputError, TooLargeError
from unspool_client.files import File, Source, groups, open_file, open_files, some_files
from unspool_client.forks import PerProcess
from unspool_client.results import FileInfo, Reconstruction, Status, file_infos, text
from unspool_client.splitting import Rows, in_parts, row_runs, split
from unspool_client.transport import Arrays, connect
from unspool_client.users_models import UsersModel, users_models

MODELS = ("reconstruct", "compress", "decompress", "image_to_tensor", "tiff_to_tensor", "video_frames", "inspect")
SHAPE_OUTPUTS = ["shape", "frames", "rank", "dtype"]  # of `inspect`
IMAGE_OUTPUTS = {"uint8": "image_u8", "uint16": "image_u16", "int16": "image_i16"}  # of `decompress`


class Client:
    """A connection to `unspool serve`. A source is a path or a bytes-like object.

    Threads may share a client. In a forked or spawned process it opens a connection of its own.

    Args:
        url: "host:8001" for gRPC, or "http://host:8000" for HTTP.
        timeout: Seconds that one call may take, with its retries. Then it raises TimeoutError.
        retries: How often to try again while the server is unreachable or overloaded, after pauses that grow from
            0.1 to 2 seconds. Then it raises ConnectionError. The default is 30, which outlasts a restart, or 4 if the
            server has never answered.
        shared_memory: Pass large tensors through /dev/shm if the server can see it. The regions are kept for reuse
            until `close`.
        secret: The server's shared secret. The default is the variable UNSPOOL_SECRET.
        tls: Use TLS for gRPC.
        ca_file: The PEM certificate that signed the server's, if the system does not trust it. It implies `tls`.
        prefix: The `--prefix` that the server's models were built with. "unspool_" is found without being given.
    """

    def __init__(
        self,
        url: str = "localhost:8001",
        *,
        timeout: float = 300,
        retries: int | None = None,
        shared_memory: bool = True,
        secret: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
        prefix: str = "",
    ) -> None:
        if not timeout > 0 or (retries or 0) < 0:
            raise InputError(f"timeout is {timeout} and retries is {retries}; give over 0 and at least 0.")
        secret = (secret or os.environ.get("UNSPOOL_SECRET", "")).strip()
        if not (secret.isascii() and secret.isprintable()):
            raise InputError("The secret must be one word of printable ASCII.")
        ca_path = None if ca_file is None else Path(ca_file)
        self._options: dict[str, Any] = {
            "url": url,
            "timeout": timeout,
            "retries": retries,
            "shared_memory": shared_memory,
        }
        self._options |= {"secret": secret, "tls": tls, "ca_file": ca_path, "prefix": prefix}
        self._timeout = timeout
        self._connections = PerProcess(
            lambda: connection.Connection(url, connect(url, tls, ca_path, secret), retries, shared_memory, prefix)
        )
        self._connections.get()  # A wrong address shows now.
        self._close = weakref.finalize(self, close_own, self._connections)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._options), ()

    @property
    def _connection(self) -> connection.Connection:
        return self._connections.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def status(self) -> Status:
        deadline, transport = self._deadline(), self._connection.transport

        def ask(seconds: float) -> Status:
            version = transport.version(seconds)
            names = {model: self._connection.served_name(model, seconds) for model in MODELS}
            own = [model for model, name in names.items() if transport.is_ready(name, seconds)]
            models = (*own, *users_models(transport, names.values(), seconds))
            return Status(transport.is_ready(None, seconds), version, models)

        with self._connection.in_use():
            return self._connection.retrying(ask, deadline)

    def inspect(
        self, sources: Iterable[Source], *, page: int | None = None, level: int = 0, stream: int | None = None
    ) -> list[FileInfo]:
        """The shape, sample type and band meaning of images, .nic files and clips, from their headers."""
        options = whole_numbers(page=page, level=level or None, stream=stream)
        return self._inspect(open_files(sources), options, [], self._deadline())

    def reconstruct(self, source: Source, quality: float = 3, *, page: int | None = None) -> Reconstruction:
        """A TIFF, PNG or JPEG as it looks after the codec, at a quality from 1 to 6."""
        inputs = repeated({"quality": row("quality", quality, np.float32, 1)} | whole_numbers(page=page), 1)
        with self._connection.infer(
            "reconstruct", [open_file(source)], inputs, ["image", "bits_per_pixel"], self._deadline(), large=True
        ) as result:
            return Reconstruction(bands_last(result["image"][0]), result["bits_per_pixel"].item())

    def compress(
        self,
        source: Source,
        quality: float = 3,
        tune: Literal["psnr", "vision"] = "psnr",
        effort: int = 1,
        max_error: int | None = None,
        *,
        page: int | None = None,
    ) -> bytes:
        """A TIFF, PNG or JPEG as a .nic file, by the rules of `Codec.encode`. It warns of what the file does not keep.

        With `max_error` and no `page`, a TIFF's pages become one stack.
        """
        # Defaults are not sent, so that an older server takes the call.
        options = whole_numbers(effort=None if effort == 1 else effort, max_error=max_error, page=page)
        options |= {"quality": row("quality", quality, np.float32, 1)}
        options |= {} if tune == "psnr" else {"tune": word("tune", tune)}
        with self._connection.infer(
            "compress", [open_file(source)], repeated(options, 1), [], self._deadline(), large=False
        ) as result:
            for dropped in text(result.get("dropped", b"")).splitlines():
                warnings.warn(f"The .nic file does not keep {dropped}.", stacklevel=2)
            return result["bitstream"].tobytes()

    def decompress(
        self, sources: Iterable[Source], *, region: Sequence[int] | None = None, page: int | None = None
    ) -> list[np.ndarray]:
        """.nic files as the arrays that were encoded, or the same (top, left, height, width) or page of each."""
        files, deadline, chosen = open_files(sources), self._deadline(), whole_numbers(page=page)
        infos = dict(enumerate(self._inspect(files, chosen, SHAPE_OUTPUTS, deadline)))
        options = chosen | given(region=(region, np.int64, 4))
        images = self._decompress(
            [file for file in files if len(infos[file.position].shape) < 4], infos, options, deadline
        )
        for file in (file for file in files if file.position not in images):
            images[file.position] = self._decompress_stack(file, infos[file.position], options, deadline)
        return [images[file.position] for file in files]

    def read_tiffs(
        self,
        sources: Iterable[Source],
        *,
        dtype: Literal["float32", "float16"] = "float32",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        white_level: float | None = None,
        page: int | None = None,
        level: int = 0,
        region: Sequence[int] | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """TIFFs of one size as an N,C,H,W array, by the rules of `unspool.read_tiffs`.

        Passing the previous result as `out` saves allocating gigabytes for each call.
        """
        options = given(region=(region, np.int64, 4)) | whole_numbers(page=page, level=level or None)
        options |= normalization(mean, std, white_level)
        output = tensor_output(dtype, out)
        return self._read_tensor("tiff_to_tensor", some_files(sources), output, options, out, self._deadline())

    def read_images(
        self,
        sources: Iterable[Source],
        size: int | Sequence[int] | None = None,
        crop: int | Sequence[int] | None = None,
        bands: Literal["rgb", "gray", "all"] | Sequence[int] | None = None,
        dtype: Literal["float32", "float16"] = "float32",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        white_level: float | None = None,
        *,
        page: int | None = None,
        level: int = 0,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """TIFF, PNG, JPEG and .nic files of any sizes as an N,C,H,W array, by the rules of `unspool.read_images`."""
        options = given(size=(size, np.int64, None), crop=(crop, np.int64, None))
        options |= {"colour": word("bands", bands)} if isinstance(bands, str) else given(bands=(bands, np.int64, None))
        options |= normalization(mean, std, white_level) | whole_numbers(page=page, level=level or None)
        output = tensor_output(dtype, out)
        return self._read_tensor("image_to_tensor", some_files(sources), output, options, out, self._deadline())

    def predict(self, model: str, sources: Iterable[Source], **inputs: Any) -> dict[str, np.ndarray]:
        """Call one of your own models that takes files, such as `unspool add-model` writes.

        Args:
            model: Its name.
            sources: The files. They are sent in as many requests as the model's batch size needs.
            **inputs: Its further inputs, such as `page`, each the same for every file.

        Returns:
            Each of its outputs by name, with a row for each file.
        """
        files, deadline = some_files(sources), self._deadline()
        with self._connection.in_use():
            config = self._connection.retrying(functools.partial(self._connection.transport.config, model), deadline)
        return UsersModel(model, config).predict(self._connection, files, inputs, deadline)

    def read_frames(
        self,
        clips: Iterable[Source],
        indices: Iterable[Sequence[int]] | None = None,
        *,
        seconds: Iterable[Sequence[float]] | None = None,
        size: int | tuple[int, int] | None = None,
        rotate: bool = True,
        stream: int | None = None,
    ) -> list[np.ndarray]:
        """For each clip, the frames at its `indices` or `seconds` as T,H,W,3 uint8, resized to `size` if given."""
        files = open_files(clips)
        if (indices is None) == (seconds is None):
            raise InputError("Give either indices or seconds.")
        key, dtype, lists = ("seconds", np.float64, seconds) if indices is None else ("indices", np.int64, indices)
        wanted = {position: row(key, values, dtype) for position, values in enumerate(() if lists is None else lists)}
        if len(wanted) != len(files):
            raise InputError(f"There are {len(files)} clips but {len(wanted)} lists of {key}. Give one for each clip.")
        options = whole_numbers(stream=stream) | {"rotate": np.array([bool(rotate)])}
        options |= whole_numbers(short_side=size) if np.isscalar(size) else given(size=(size, np.int64, 2))
        return self._read_frames(files, key, wanted, options, self._deadline())

    def _deadline(self) -> float:
        if not self._close.alive:
            raise ValueError("This client is closed. Make a new one.")
        return time.monotonic() + self._timeout

    def _inspect(self, files: list[File], options: Arrays, outputs: list[str], deadline: float) -> list[FileInfo]:
        infos = []
        for group in groups(files, connection.MAX_MESSAGE_BYTES):
            inputs = repeated(options, len(group))
            with self._connection.infer("inspect", group, inputs, outputs, deadline, large=False) as result:
                infos += file_infos(result)
        return infos

    def _decompress(
        self, files: list[File], infos: dict[int, FileInfo], options: Arrays, deadline: float
    ) -> dict[int, np.ndarray]:
        """The images by their positions."""
        images = {}

        def output_of(file: File) -> str:
            return IMAGE_OUTPUTS.get(infos[file.position].dtype.name, "image_u8")  # The server refuses other files.

        def fetch(group: list[File]) -> None:
            output, inputs = output_of(group[0]), repeated(options, len(group))
            shapes = [] if "region" in options else [(*infos[file.position].shape, 1)[:3] for file in group]
            with (
                preparing(shapes, infos[group[0].position].dtype, connection.MAX_MESSAGE_BYTES) as spares,
                self._connection.infer("decompress", group, inputs, [output, "shape"], deadline, large=True) as result,
            ):
                for file, image in zip(group, unpadded(result[output], result["shape"], spares()), strict=True):
                    images[file.position] = image.reshape(image.shape[: len(infos[file.position].shape)])

        def divide(file: File, error: TooLargeError) -> None:
            runs = row_runs(options, infos[file.position].shape, error)
            images[file.position] = np.concatenate(
                [self._decompress([file], infos, run, deadline)[file.position] for run in runs]
            )

        for output in IMAGE_OUTPUTS.values():
            in_parts([file for file in files if output_of(file) == output], fetch, divide)
        return images

    def _decompress_stack(self, file: File, info: FileInfo, options: Arrays, deadline: float) -> np.ndarray:
        infos = {file.position: FileInfo(info.shape[1:], info.dtype)}
        pages = (options | whole_numbers(page=page) for page in range(info.shape[0]))
        return np.stack([self._decompress([file], infos, page, deadline)[file.position] for page in pages])

    def _read_tensor(
        self, model: str, files: list[File], output: str, options: Arrays, out: np.ndarray | None, deadline: float
    ) -> np.ndarray:
        tensor = Rows(
            files,
            "(bands, height, width)",
            out,
            spreads_gray=model == "image_to_tensor" and not {"bands", "colour"} & {*options},
        )

        def fetch(group: list[File]) -> None:
            inputs = repeated(options, len(group))
            with self._connection.infer(model, group, inputs, [output], deadline, large=True) as result:
                tensor.store(group, result[output])

        def divide(file: File, error: TooLargeError) -> None:
            chosen: Arrays = {key: options[key] for key in ("page", "level") if key in options}
            (info,) = self._inspect([file], chosen, SHAPE_OUTPUTS, deadline)
            runs = row_runs(options, info.shape, error)
            parts = [self._read_tensor(model, [file], output, run, None, deadline) for run in runs]
            tensor.store([file], np.concatenate(parts, axis=2))

        in_parts(files, fetch, divide if model == "tiff_to_tensor" else None)
        return tensor.whole()

    def _read_frames(
        self, files: list[File], key: str, wanted: dict[int, np.ndarray], options: Arrays, deadline: float
    ) -> list[np.ndarray]:
        frames = {}

        def fetch(group: list[File]) -> None:
            rows = [wanted[file.position] for file in group]
            count = np.array([[len(values)] for values in rows], np.int64)
            inputs = repeated(options, len(group)) | {key: padded(rows), "count": count}
            outputs = ["frames", "shape"]
            with self._connection.infer("video_frames", group, inputs, outputs, deadline, large=True) as result:
                for file, clip in zip(group, unpadded(result["frames"], result["shape"]), strict=True):
                    frames[file.position] = clip

        def divide(file: File, error: TooLargeError) -> None:
            runs = split(wanted[file.position], error)
            parts = [self._read_frames([file], key, {file.position: run}, options, deadline)[0] for run in runs]
            frames[file.position] = np.concatenate(parts)

        in_parts(files, fetch, divide)
        return [frames[file.position] for file in files]


def close_own(connections: PerProcess[connection.Connection]) -> None:
    if own := connections.peek():
        own.close()


def unpadded(batch: np.ndarray, shapes: np.ndarray, spares: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
    return copies([item[tuple(map(slice, shape))] for item, shape in zip(batch, shapes.tolist(), strict=True)], spares)
