"""Kinds of values, and flags that several commands have."""

import argparse
import ast
import math
import re
from collections.abc import Callable
from pathlib import Path

DEFAULT_PORT = 8470
DATA = "a folder, a table of labels, a zip or an .npz"

Parser = argparse.ArgumentParser


def whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            limits = f"from {least} up" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")
        return int(text)

    return parse


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def share(text: str) -> float:
    try:
        numerator, slash, denominator = text.partition("/")
        if 0 < (value := float(numerator) / float(denominator if slash else 1)) <= 1:
            return value
    except (ValueError, ZeroDivisionError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a share up to 1, such as 0.25 or 1/4")


def listed(text: str) -> list[str]:
    """With commas between them, or as a list is written in JSON or Python."""
    if not (found := re.fullmatch(r"\s*\[([^\[\]]*)\]\s*", text)):
        return [part.strip() for part in text.split(",") if part.strip()]
    try:
        return [str(value).strip() for value in ast.literal_eval(text.strip())]
    except (ValueError, SyntaxError):
        # A shell has taken the quotation marks.
        return listed(found[1])


def image_size(text: str) -> int | tuple[int, int]:
    if not re.fullmatch(r"\s*0*[1-9]\d{0,8}(\s*[xX\u00d7]\s*0*[1-9]\d{0,8})?\s*", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from 1 up, or HEIGHTxWIDTH"
        )
    height, *width = map(int, re.findall(r"\d+", text))
    return (height, width[0]) if width else height


def one_of(*choices: str) -> Callable[[str], str]:
    """Unlike argparse's `choices`, it also checks a default that came from the environment."""

    def parse(text: str) -> str:
        if (choice := text.strip().lower()) not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return choice

    return parse


def json_flag(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def authority(parser: Parser) -> None:
    meaning = "trust this certificate authority instead of the usual ones (FEDFIT_CA_FILE)"
    parser.add_argument("--ca-file", type=Path, metavar="FILE.pem", help=meaning)


def image_format(parser: Parser, other_models: str = "") -> None:
    parser.add_argument(
        "--model", help=f"a built-in one, such as cnn, resnet18 or mobilenet-v2{other_models}"
    )
    input_shape(parser)


def input_shape(parser: Parser) -> None:
    add = parser.add_argument
    add("--image-size", type=image_size, metavar="PIXELS", help="a side, or HEIGHTxWIDTH (32)")
    add("--channels", type=whole(1), metavar="N", help="1 for grey, 3 for colour (3)")


def input_kind(parser: Parser) -> None:
    add = parser.add_argument_group("sound and motion").add_argument
    add(
        "--input",
        type=one_of("image", "sound", "motion"),
        metavar="KIND",
        help="image, sound, or motion with --channels (image)",
    )
    add(
        "--seconds",
        type=positive,
        metavar="S",
        help="of a clip or a window (sound: 1; motion: 2.56)",
    )
    add("--rate", type=positive, metavar="HZ", help="samples a second (sound: 16000; motion: 50)")
    add("--columns", type=listed, metavar="a,b,c", help="which CSV columns are motion's channels")


def resize_rule(parser: Parser) -> None:
    meaning = "how a picture of another shape is made to fit (crop)"
    parser.add_argument("--resize", choices=("crop", "pad", "stretch"), help=meaning)


def table_hints(parser: Parser) -> None:
    add = parser.add_argument_group("a table of labels, where fedfit cannot tell").add_argument
    add("--path-column", metavar="HEADING", help="or its number, from 1")
    add("--label-column", metavar="HEADING", help="or its number, from 1")
    add("--images", type=Path, metavar="DIR", help="the folder that its paths start from")
