"""A slow decoder written from docs/format.md alone. It shares no code with Unspool."""

import struct
import zlib

import numpy as np
import onnxruntime

LOWEST = 2**24


class Lanes:
    def __init__(self, data, count, tables):
        self.states = list(struct.unpack_from(f"<{count}I", data))
        self.bytes, self.tables = iter(data[4 * count :]), tables

    def read(self, table_numbers):
        symbols = []
        for index, number in enumerate(table_numbers.ravel()):
            bounds, lane = self.tables[number], index % len(self.states)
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


def decode_tile(data, rows, columns, step, lane_count, arrays):
    frequencies = np.split(arrays["frequencies"], arrays["table_sizes"].cumsum()[:-1])
    lanes = Lanes(data, lane_count, [np.append(0, table.cumsum(dtype=int)) for table in frequencies])
    bias, slope = arrays["hyper_affine"]
    hyper_tables = arrays["hyper_tables"].take((bias + slope * step) >> 30, mode="clip")
    features = lanes.read(np.tile(hyper_tables, (-(-rows // 4), -(-columns // 4), 1))).clip(-127, 127)
    number = 0
    while True:
        multiplier, bias, slope = arrays[f"affine{number}"]
        values = convolve(features, arrays[f"weight{number}"]) * multiplier + bias + slope * step
        number += 1
        if f"weight{number}" not in arrays:
            break
        features, channels = (values >> 30).clip(0, 255), arrays[f"weight{number}"].shape[3]
        if features.shape[2] == 4 * channels:
            height, width, _ = features.shape
            features = features.reshape(height, width, 2, 2, -1).swapaxes(1, 2).reshape(2 * height, 2 * width, -1)
    choices, means = np.split(values[:rows, :columns], 2, 2)
    symbols = lanes.read(arrays["latent_tables"].take(choices >> 30, mode="clip"))
    assert set(lanes.states) == {LOWEST} and next(lanes.bytes, None) is None
    base, slope = arrays["channel_steps"]
    means = (means / 2**30).clip(-1024, 1024).astype(np.float16)
    return (symbols * 2 ** (base + slope * step / 256) + means).clip(-1024, 1024)


def decode(data, folder):
    magic, version, bits, axes, lanes, _, height, width, length, header_length, bands, planes, step, _, tile = (
        struct.unpack_from("<4s4B8sIIQIHHhHH", data)
    )
    assert (magic, version, length) == (b"\x89NIC", 1, len(data))
    assert zlib.crc32(data[: header_length - 4]).to_bytes(4, "little") == data[header_length - 4 : header_length]
    ranges = iter(np.frombuffer(data, "<u2", 2 * bands, 46 + planes).reshape(-1, 2).astype(int))
    index, position = 46 + planes + 4 * bands, header_length
    arrays, synthesis = dict(np.load(folder / "entropy.npz")), onnxruntime.InferenceSession(folder / "synthesis.onnx")
    rows, columns, side, image = -(-height // 16), -(-width // 16), tile // 16, []
    for group in data[46 : 46 + planes]:
        latents = np.zeros((rows, columns, arrays["channel_steps"].shape[1]), np.float16)
        for top in range(0, rows, side):
            for left in range(0, columns, side):
                size, checksum = struct.unpack_from("<II", data, index)
                coded, part = data[position : position + size], latents[top : top + side, left : left + side]
                assert zlib.crc32(coded) == checksum
                part[:] = decode_tile(coded, *part.shape[:2], step, lanes, arrays)
                index, position = index + 8, position + size
        [[blocks]] = synthesis.run(None, {"latents": latents[None], "inside": np.ones((1, rows, columns, 1), "f2")})
        pixels = blocks.reshape(2 * rows, 2 * columns, 8, 24).swapaxes(1, 2).reshape(16 * rows, -1, 3).astype(float)
        for plane in pixels.transpose(2, 0, 1) if group == 3 else [pixels.mean(2)]:
            low, high = next(ranges)
            image.append(low + np.floor((plane[:height, :width] + 0.5).clip(0, 1) * (high - low) + 0.5))
    return np.dstack(image).astype(f"u{bits // 8}").reshape((height, width, bands)[:axes])
