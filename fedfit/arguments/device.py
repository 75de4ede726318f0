"""The flags of commands that run on a device, or on their own."""

from pathlib import Path

from fedfit.arguments.common import (
    DATA,
    Parser,
    authority,
    image_format,
    input_kind,
    input_shape,
    listed,
    positive,
    resize_rule,
    share,
    table_hints,
    whole,
)

_ENGINES = ("auto", "onnx", "torch", "torch-gpu")


def demo(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        default=Path("fedfit-demo"),
        metavar="DIR",
        help="for the models (%(default)s)",
    )
    add("--rounds", type=whole(1), default=20, metavar="N", help="of training (%(default)s)")
    add(
        "--seed",
        type=whole(0, 2**31 - 1),
        default=10,
        metavar="S",
        help="deals out the images (%(default)s)",
    )
    add("--keep-open", action="store_true", help="leave the dashboard up until Ctrl-C")


def join(parser: Parser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the coordinator")
    add("--token", metavar="JOIN_TOKEN", help="needed the first time (FEDFIT_JOIN_TOKEN)")
    authority(parser)
    add("--data", type=Path, metavar="PATH", help=DATA)
    table_hints(parser)
    add(
        "--state",
        type=Path,
        default=Path("fedfit-state"),
        metavar="DIR",
        help="where the device keeps its files (%(default)s)",
    )
    add("--name", help="how the device appears to admins (its host name)")
    add("--no-host-name", action="store_true", help="without --name, appear as 'device'")
    add("--rounds", type=whole(0), metavar="N", help="0 only fetches and personalises (all)")
    add("--timeout", type=positive, metavar="SECONDS", help="give up after this long")
    add("--out", type=Path, metavar="MODEL.onnx", help="export the personal model; or .safetensors")
    add("--rejoin", action="store_true", help="enrol as a new device, and keep the added images")
    add(
        "--lean",
        type=float,
        default=0.5,
        metavar="L",
        help="how far to favour its own classes, 0 to 1 (%(default)s)",
    )
    add("--engine", choices=_ENGINES, default="auto", help="what trains; auto measures (auto)")
    add = parser.add_argument_group("refuse a federation that protects less").add_argument
    add("--max-epsilon", type=positive, metavar="E", help="of differential privacy")
    add("--require-secure-aggregation", action="store_true", help="updates must be masked")
    add = parser.add_argument_group("budget").add_argument
    add(
        "--max-macs-fraction",
        type=share,
        metavar="F",
        help="share of the full model's computation, such as 1/4",
    )
    add("--max-memory-mb", type=positive, metavar="M", help="for the SDK and its worker")
    add("--max-round-seconds", type=positive, metavar="S", help="training time a round")
    add("--max-upload-bytes", type=whole(1), metavar="B", help="size of an update")
    add("--max-latency-ms", type=positive, metavar="T", help="median time of a prediction")
    add("--max-file-bytes", type=whole(1), metavar="B", help="size of the ONNX file")
    add(
        "--threads", type=whole(1), metavar="N", help="to compute on (half of the cores, at most 4)"
    )
    add("--no-int8", action="store_true", help="never round the model to 8-bit numbers")
    add = parser.add_argument_group("training waits").add_argument
    add("--max-celsius", type=positive, metavar="C", help="from this heat (78 on a Pi, else 95)")
    meaning = "below this, while unplugged (%(default)s)"
    add("--min-battery-percent", type=whole(0, 100), default=30, metavar="P", help=meaning)


def predict(parser: Parser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="from join or download")
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE", help="or a recording, or a folder of them"
    )


def evaluate(parser: Parser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="from join or download")
    parser.add_argument("data", type=Path, metavar="DATA", help=DATA)
    table_hints(parser)


def check(parser: Parser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help=DATA)
    add("--model", type=Path, metavar="MODEL.onnx", help="take the classes and the input from it")
    add("--classes", type=listed, metavar="a,b,c", help="to expect (those that the data has)")
    add("--preset", choices=("photos",), help="take the input's size from it")
    input_shape(parser)
    resize_rule(parser)
    input_kind(parser)
    add("--out", type=Path, metavar="SHEET.png", help="the contact sheet (fedfit-check.png)")
    table_hints(parser)


def bench(parser: Parser) -> None:
    add = parser.add_argument
    image_format(parser)
    add("--name", help="this device's name in the results (its host name)")
    add(
        "--threads", type=whole(1), metavar="N", help="to compute on (half of the cores, at most 4)"
    )
    add("--seconds", type=positive, default=45, metavar="S", help="of timing (%(default)s)")
    add("--out", type=Path, metavar="FILE.json", help="with the plot beside it (fedfit-bench.json)")
    add("--merge", type=Path, nargs="+", metavar="FILE.json", help="compare earlier results")
    add = parser.add_argument_group("real rounds").add_argument
    add("--url", help="a coordinator with which to time rounds as well")
    add("--token", metavar="JOIN_TOKEN", help="of that federation (FEDFIT_JOIN_TOKEN)")
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="to train on (noise, if the federation's name has 'bench')",
    )
    add("--rounds", type=whole(1), default=5, metavar="N", help="to time (%(default)s)")


def simulate(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "scenario", type=Path, metavar="SCENARIO.toml", help="the data, the devices and the methods"
    )
    add("--data", type=Path, default=Path(), metavar="DIR", help="where data.path starts (here)")
    add(
        "--method", action="append", metavar="M", help="repeat it to compare; all: every one listed"
    )
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a method's setting")
    add("--seed", type=whole(0, 2**31 - 1), metavar="S", help="deals out the data (the scenario's)")
    add("--rounds", type=whole(1), metavar="N", help="of training (the scenario's)")
    add("--out", type=Path, metavar="DIR", help="for results (fedfit-simulation/SCENARIO)")
    add("--fresh", action="store_true", help="start again, even if a run could be resumed")
    add("--workers", type=whole(1, 4096), metavar="N", help="devices computed at once (all cores)")
    add("--engine", choices=_ENGINES, help="what trains (the scenario's; auto prefers onnx)")
    add(
        "--backend",
        choices=("local", "ray"),
        default="local",
        help="where devices compute (%(default)s)",
    )
    add("--ray-address", metavar="ADDRESS", help="a Ray cluster (a Ray of its own on this machine)")


def no_flags(parser: Parser) -> None:
    pass
