"""Pictures whose content is known, drawn from a seed."""

import base64
import datetime
import io
import random
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SHOPS = ["CORNER MARKET", "BLUE DOOR CAFE", "HILL HARDWARE", "GREEN GROCER", "CITY BOOKS"]
_GOODS = ["Milk", "Bread", "Coffee", "Apples", "Batteries", "Notebook", "Soap", "Cheese", "Tape", "Rice"]
_DATES = ["%Y-%m-%d", "%d/%m/%Y", "%d %b %Y", "%B %d, %Y"]
_COLOURS = ["red", "green", "blue", "orange", "purple"]


class Receipt(NamedTuple):
    image: Image.Image
    total: Decimal
    date: datetime.date


def receipt(seed, size=(480, 640)):
    """Each day is past the 12th, so no date can be read month first."""
    rng = random.Random(seed)
    date = datetime.date(rng.randint(2019, 2026), rng.randint(1, 12), rng.randint(13, 28))
    prices = {name: Decimal(rng.randint(80, 2500)) / 100 for name in rng.sample(_GOODS, rng.randint(2, 5))}
    total = sum(prices.values())
    lines = [(rng.choice(_SHOPS), ""), (f"Date: {date.strftime(_DATES[seed % len(_DATES)])}", ""), ("", "")]
    lines += [*((name, f"{price:.2f}") for name, price in prices.items()), ("", ""), ("TOTAL", f"{total:.2f}")]
    image = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size[1] // 21)
    for index, (left, right) in enumerate(lines):
        top = size[1] // 16 * (1.3 * index + 1)
        draw.text((size[0] // 12, top), left, "black", font)
        draw.text((size[0] * 11 // 12, top), right, "black", font, "ra")
    return Receipt(image, total, date)


def shapes(seed, size=(640, 480)):
    rng, image = random.Random(seed), Image.new("RGB", size, "white")
    draw, count = ImageDraw.Draw(image), rng.randint(1, 3)
    for index, colour in enumerate(rng.sample(_COLOURS, count)):
        circle = size[0] * (index + 0.5) / count, size[1] / 2, min(size[0] / count, size[1]) * 0.4
        draw.regular_polygon(circle, rng.choice([3, 4, 60]), fill=colour)
    return image


def noise(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(image, kind="PNG"):
    return base64.b64encode(saved(image, kind)).decode()


def url(image):
    return f"data:image/png;base64,{encoded(image)}"
