"""A slow decoder written from docs/format-learned.md alone. It shares no code with Unspool."""

import hashlib
import json
import struct

import numpy as np
import onnxruntime

from tests.codec import specification_container

LOWEST = 2**24


class Lanes:
    def __init__(self, data, count, tables):
        self.states = list(struct.unpack_from(f"<{count}I", data))
        self.bytes, self.tables, self.read_so_far = iter(data[4 * count :]), tables, 0

    def read(self, table_numbers, first_coded=0):
        symbols = []
        for number in table_numbers.ravel():
            if number < first_coded:
                symbols.append(0)
                continue
            bounds, lane = self.tables[number], self.read_so_far % len(self.states)
            self.read_so_far += 1
            slot = self.states[lane] % 2**16
            place = int(np.searchsorted(bounds, slot, "right")) - 1
            state = int(bounds[place + 1] - bounds[place]) * (self.states[lane] >> 16) + slot - int(bounds[place])
            for _ in range(2):
                if state < LOWEST:
                    state = state << 8 | next(self.bytes)
            self.states[lane] = state
            if place == len(bounds) - 2:
                symbols += struct.unpack("<h", bytes([next(self.bytes), next(self.bytes)]))
            else:
                symbols.append((place + 1) // 2 if place % 2 else -place // 2)
        return np.reshape(symbols, table_numbers.shape)


def convolve(features, weight):
    rows, columns, _ = features.shape
    size = weight.shape[1]
    padded = np.pad(features, [(size // 2,) * 2] * 2 + [(0, 0)])
    taps = [(down, across) for down in range(size) for across in range(size)]
    return sum(padded[y : y + rows, x : x + columns] @ weight[:, y, x].T.astype(float) for y, x in taps).astype(int)


def rows_of(array, count):
    return np.pad(array, [(0, count - len(array)), (0, 0)])


def layer(features, arrays, name, number, head):
    multiplier, bias, slope, vision = rows_of(arrays[f"{name}affine{number}"], 4)
    sums = convolve(features, arrays[f"{name}weight{number}"])
    return sums * multiplier + bias + slope * head.step + vision * head.tune


def half(values, bound):
    return values.clip(-bound, bound).astype(np.float16).astype(float)


def context(features, symbols, arrays, head):
    """The context network's values at every place, of which those for the second pass count."""
    neighbours = []
    for axis in (0, 1):
        margins = [(axis == 0,) * 2, (axis == 1,) * 2, (0, 0)]
        padded = np.pad(symbols, np.array(margins, int), "reflect" if symbols.shape[axis] > 1 else "constant")
        neighbours += [padded.take(range(start, start + symbols.shape[axis]), axis) for start in (0, 2)]
    activity = arrays["activity"].take(np.abs(neighbours).sum(0), mode="clip")
    inputs = np.dstack([features, activity, *((128 + 4 * side[..., -64:]).clip(0, 255) for side in neighbours)])
    hidden = (layer(inputs, arrays, "context_", 0, head) >> 30).clip(0, 255)
    return layer(np.dstack([inputs, hidden]), arrays, "context_", 1, head)


def along_the_trellis(symbols):
    states, levels = np.zeros(symbols.shape[:2], int), []
    for symbol in np.moveaxis(symbols, 2, 0):
        levels.append(np.sign(symbol) * np.minimum(35 * abs(symbol) + np.where(states % 2, -10, 4), 32767) / 32)
        states = (states ^ np.where(states % 2, 333, 0) ^ np.where(symbol % 2, 242, 0)) // 2
    return np.dstack(levels)


def decode_tile(data, rows, columns, head, arrays):
    two_passes, channels = "activity" in arrays, arrays["channel_steps"].shape[1]
    frequencies = np.split(arrays["frequencies"], arrays["table_sizes"].cumsum()[:-1])
    bounds = [np.append(0, table.cumsum(dtype=int)) for table in frequencies]
    lanes = Lanes(*((data[3:], data[2] % 128) if two_passes else (data, head.lanes)), bounds)
    choices = [1, head.step, head.tune] @ rows_of(arrays["hyper_affine"], 3) >> 30
    hyper_tables = arrays["hyper_tables"].take(choices, mode="clip")
    features = lanes.read(np.tile(hyper_tables, (-(-rows // 4), -(-columns // 4), 1))).clip(-127, 127)
    number = 0
    while f"weight{number + 1}" in arrays:
        features = (layer(features, arrays, "", number, head) >> 30).clip(0, 255)
        number += 1
        if features.shape[2] == 4 * arrays[f"weight{number}"].shape[3]:
            height, width, _ = features.shape
            features = features.reshape(height, width, 2, 2, -1).swapaxes(1, 2).reshape(2 * height, 2 * width, -1)
    choices, floats = np.split(layer(features, arrays, "", number, head)[:rows, :columns], [channels], 2)
    tables, floats = arrays["latent_tables"].take(choices >> 30, mode="clip"), floats / 2**30
    steps = 2.0 ** ([1, head.step / 256, head.tune] @ rows_of(arrays["channel_steps"], 3))
    means = half(floats[..., :-64] if two_passes else floats, 1024)
    if two_passes:
        steps = steps * 2 ** half(floats[..., -64:], 4).repeat(8, 2)[..., :channels]
        anchors, symbols = np.indices((rows, columns)).sum(0) % 2 == 0, np.zeros(tables.shape, int)
        symbols[anchors] = lanes.read(tables[anchors], data[0])
        choices, shifts = np.split(context(features[:rows, :columns], symbols, arrays, head)[~anchors], [channels], 1)
        symbols[~anchors] = lanes.read(arrays["latent_tables"].take(choices >> 30, mode="clip"), data[1])
        means[~anchors, -64:] = half(means[~anchors, -64:] + shifts / 2**30 * steps[~anchors, -64:], 1024)
    else:
        symbols = lanes.read(tables)
    assert set(lanes.states) == {LOWEST} and next(lanes.bytes, None) is None
    latents = (along_the_trellis(symbols) if two_passes and data[2] >= 128 else symbols) * steps
    latents += head.tune * arrays.get("vision_marks", 0)
    latents[..., -means.shape[2] :] += means
    return latents.clip(-1024, 1024)


def identity(folder):
    """Of a version 2 checkpoint."""
    text = f"halo {json.loads((folder / 'codec.json').read_text())['halo']}\n".encode()
    for name, values in sorted(np.load(folder / "entropy.npz").items()):
        text += f"{name} {values.dtype} {' '.join(map(str, values.shape))}\n".encode() + values.tobytes()
    return hashlib.sha256(text + (folder / "synthesis.onnx").read_bytes()).digest()[:8]


def decode(data, folder):
    head = specification_container.read(data)
    arrays, synthesis = dict(np.load(folder / "entropy.npz")), onnxruntime.InferenceSession(folder / "synthesis.onnx")
    rows, columns, side = -(-head.height // 16), -(-head.width // 16), head.tile // 16
    tiles, ranges, image = iter(head.tiles), iter(head.ranges), []
    for group in head.groups:
        latents = np.zeros((rows, columns, arrays["channel_steps"].shape[1]), np.float16)
        for top in range(0, rows, side):
            for left in range(0, columns, side):
                part = latents[top : top + side, left : left + side]
                part[:] = decode_tile(next(tiles), *part.shape[:2], head, arrays)
        [[blocks]] = synthesis.run(None, {"latents": latents[None], "inside": np.ones((1, rows, columns, 1), "f2")})
        pixels = blocks.reshape(2 * rows, 2 * columns, 8, 24).swapaxes(1, 2).reshape(16 * rows, -1, 3).astype(float)
        for plane in pixels.transpose(2, 0, 1) if group == 3 else [pixels.mean(2)]:
            low, high = next(ranges)
            image.append(low + np.floor((plane[: head.height, : head.width] + 0.5).clip(0, 1) * (high - low) + 0.5))
    return np.dstack(image).astype(head.dtype).reshape(head.shape)
