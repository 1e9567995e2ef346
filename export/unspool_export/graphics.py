"""Generated pictures with what photographs lack: text, flat and saturated colour, hard edges and noise."""

import string
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def random_graphic(random: np.random.Generator, side: int) -> np.ndarray:
    def colour() -> tuple[int, ...]:
        kinds: list[Any] = [
            random.integers(0, 256, 3),
            255 * random.integers(0, 2, 3),
            [255 * random.integers(0, 2)] * 3,
        ]
        return tuple(int(level) for level in kinds[random.integers(3)])

    picture = Image.new("RGB", (side, side), colour())
    draw = ImageDraw.Draw(picture)
    if random.random() < 0.25:
        return np.asarray(picture, np.float32)
    if random.random() < 0.4:
        picture.paste(colour(), mask=Image.fromarray(_pattern(random, side)))
    for _ in range(random.integers(0, 60) * (random.random() < 0.3)):
        draw.line(random.integers(0, side, 4).tolist(), colour(), int(random.integers(1, 5)))
    for _ in range(random.integers(0, 12) * (random.random() < 0.7)):
        box = np.sort(random.integers(-side // 4, side * 5 // 4, (2, 2)), 0).flatten().tolist()
        (draw.rectangle, draw.ellipse, draw.line)[random.integers(3)](box, fill=colour())
    if random.random() < 0.45:
        font_size, ink = int(random.integers(10, 40)), colour()
        font = ImageFont.load_default(font_size)
        for top in range(int(random.integers(side // 2)), side, font_size * 3 // 2):
            text = "".join(random.choice(list(string.ascii_letters + string.digits + " " * 12), 60))
            draw.text((int(random.integers(-20, side // 3)), top), text, fill=ink, font=font)
    pixels = np.asarray(picture, np.float32)
    if random.random() < 0.1:
        pixels = pixels + random.normal(0, random.uniform(2, 40), (side, side, random.choice([1, 3])))
    return pixels.clip(0, 255)


def _pattern(random: np.random.Generator, side: int) -> np.ndarray:
    """Stripes, a chequerboard, a grid or rings, upright or turned, and often in step with the codec's blocks."""
    period = random.choice([2, 4, 8, 16, 32]) if random.random() < 0.5 else np.exp(random.uniform(0.7, 3.7))
    angle = random.uniform(0, np.pi) if random.random() < 0.35 else 0
    places = (np.arange(side)[:, None] + 1j * np.arange(side)) * np.exp(1j * angle) / period
    down, across = np.floor(places.real), np.floor(places.imag)
    chequered, grid = (down + across) % 2, (places.real - down < 0.25) | (places.imag - across < 0.25)
    return [down % 2, chequered, chequered, grid, np.floor(np.abs(places)) % 2][random.integers(5)] > 0


def random_texture(random: np.random.Generator, side: int) -> np.ndarray:
    """Noise with the spectrum of a photograph, and contrast that varies from place to place."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side

    def field(slope: float) -> np.ndarray:
        values = np.fft.irfft2(np.fft.rfft2(random.normal(size=(side, side))) / frequency**slope)
        return (values - values.mean()) / values.std()

    brightness = field(random.uniform(0.7, 1.4)) * np.exp(0.6 * field(2)) * random.uniform(20, 60)
    colour = np.stack([field(1.5) for _ in range(3)], 2) * random.uniform(5, 30)
    return (random.uniform(80, 170) + brightness[..., None] + colour).clip(0, 255)
