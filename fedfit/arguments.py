"""Every command and flag. This imports nothing heavy."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path

DEFAULT_PORT = 8470

Parser = argparse.ArgumentParser


def build_parser() -> Parser:
    parser = Parser(
        prog="fedfit",
        description="Federated learning in which every device gets a model that fits it.",
        epilog="New here? Run: fedfit demo",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_flags) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_flags(command)
        if name not in ("serve", "token"):
            _json(command)
    return parser


def _json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


class _Version(argparse.Action):
    def __call__(self, parser: Parser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"fedfit {version('fedfit')}")  # noqa: T201
        parser.exit()


def _whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            limits = f"from {least} up" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")
        return int(text)

    return parse


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _demo(parser: Parser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("fedfit-demo"), metavar="DIR", help="(%(default)s)")
    add("--rounds", type=_whole(1), default=20, metavar="N", help="(%(default)s)")
    add("--seed", type=_whole(0, 2**31 - 1), default=10, metavar="S", help="(%(default)s)")


def _database(parser: Parser) -> None:
    default = os.environ.get("FEDFIT_DB") or "fedfit.db"
    meaning = "a SQLite file, or postgresql://... (FEDFIT_DB, or fedfit.db)"
    parser.add_argument("--db", default=default, metavar="URL", help=meaning)


def _authority(parser: Parser) -> None:
    meaning = "trust this certificate authority instead of the usual ones (FEDFIT_CA_FILE)"
    parser.add_argument("--ca-file", type=Path, metavar="FILE.pem", help=meaning)


def _serve(parser: Parser) -> None:
    add = parser.add_argument
    _database(parser)
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (%(default)s)")
    add("--port", type=_whole(0, 65_535), default=DEFAULT_PORT, help="0: any free (%(default)s)")
    add("--public-url", metavar="URL", help="where devices reach it, if not where admins do")
    add("--tls-cert", type=Path, metavar="FILE.pem", help="serve HTTPS with this certificate chain")
    add("--tls-key", type=Path, metavar="FILE.pem", help="its private key")


def _backup(parser: Parser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    _database(parser)


def _restore(parser: Parser) -> None:
    _backup(parser)
    parser.add_argument(
        "--replace", action="store_true", help="overwrite a database that is in use"
    )


def _token(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    create, listing, revoke = map(actions.add_parser, ("create", "list", "revoke"))
    add = create.add_argument
    add("role", choices=("admin", "read", "join"))
    add("--federation", metavar="NAME", help="of a join token")
    add("--label", help="to recognise it in the list")
    add("--days", type=float, help="until it expires; 0: never (30 for a join token, else never)")
    add("--max-uses", type=_whole(1), metavar="N", help="devices that a join token admits")
    revoke.add_argument("id", type=_whole(1), metavar="ID", help="from the list")
    for action in (create, listing, revoke):
        _admin(action)
        _json(action)


def _devices(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--revoke", type=_whole(1), metavar="ID", help="shut this device out")
    _admin(parser)


def _admin(parser: Parser) -> None:
    parser.add_argument("--url", help=f"the coordinator (FEDFIT_URL, or port {DEFAULT_PORT} here)")
    _authority(parser)


def _image_format(parser: Parser, other_models: str = "") -> None:
    add = parser.add_argument
    add("--model", help=f"a built-in one, such as cnn, resnet18 or mobilenet-v2{other_models}")
    add("--image-size", type=_whole(1), metavar="PIXELS", help="the model's input side (32)")
    add("--channels", type=int, choices=(1, 3), help="1 for grey, 3 for colour (3)")


def _create(parser: Parser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME")
    add("--classes", type=_listed, required=True, metavar="a,b,c", help="as devices' folders have")
    _image_format(parser, "; or your own, as package.module:factory")
    add(
        "--sizes",
        type=_listed,
        metavar="1,1/2,...",
        help="shares of the MACs to offer (halving to 1/32)",
    )
    add("--method", help="how devices learn together (fedfit)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a method's setting")
    add("--seed", type=_whole(0), metavar="S", help="for initial weights and batches (0)")
    add("--join-token-days", type=float, metavar="D", help="until it expires; 0: never (30)")
    add(
        "--join-token-uses", type=_whole(1), metavar="N", help="devices that it admits (any number)"
    )
    _admin(parser)
    add = parser.add_argument_group("rounds").add_argument
    add("--rounds", type=_whole(1), metavar="N", help="finish after N rounds (never)")
    add("--updates-per-round", type=_whole(1), metavar="K", help="(one from each device present)")
    add("--quorum", type=_whole(1), metavar="Q", help="fewest updates that close a round (1)")
    add("--deadline-seconds", type=_positive, metavar="S", help="a round's longest wait (300)")
    add("--over-selection", type=float, metavar="F", help="spare places, as a share of K (0)")
    add("--asynchronous", action="store_true", help="late updates count in a later round")
    add("--max-staleness", type=_whole(1), metavar="N", help="by at most N rounds (10)")
    add = parser.add_argument_group("protection from bad updates").add_argument
    add("--clip", type=float, metavar="F", help="largest change, in times the median; 0: off (5)")
    add("--max-weight", type=float, metavar="F", help="the same for a device's images (5)")
    add("--average", choices=("mean", "trimmed", "median"), help="of each coordinate (mean)")
    add("--trim", type=_positive, metavar="F", help="the share dropped at each end (0.2)")
    add = parser.add_argument_group("pre-trained and own models").add_argument
    add("--weights", metavar="FILE|NAME", help="safetensors, or a name on Hugging Face")
    add("--calibration", type=Path, metavar="PATH", help="photos to rank channels on; not uploaded")
    add("--pretrained", action=argparse.BooleanOptionalAction, help="(told from the model)")
    add("--freeze", type=_listed, metavar="LAYER,...", help="not to train; body: all but the head")
    add("--batch-norm", choices=("fixed", "shared"), help="its statistics (fixed if pre-trained)")
    add("--mean", type=_listed, metavar="R,G,B", help="of pixels in 0..1 (the weights' own)")
    add("--std", type=_listed, metavar="R,G,B")


def _download(parser: Parser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME")
    add("--out", type=Path, required=True, metavar="FILE", help="ending in .onnx or .safetensors")
    add("--max-macs-fraction", type=_positive, default=1, metavar="F", help="(the full model)")
    _admin(parser)


def _status(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="one federation, in detail")
    _admin(parser)


def _join(parser: Parser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the coordinator")
    add("--token", metavar="JOIN_TOKEN", help="needed the first time (FEDFIT_JOIN_TOKEN)")
    _authority(parser)
    add("--data", type=Path, metavar="PATH", help="class folders, a .csv or an .npz")
    add("--state", type=Path, default=Path("fedfit-state"), metavar="DIR", help="(%(default)s)")
    add("--name", help="how the device appears to admins (its host name)")
    add("--rounds", type=_whole(0), metavar="N", help="0 only fetches and personalises (all)")
    add("--timeout", type=_positive, metavar="SECONDS", help="give up after this long")
    add("--out", type=Path, metavar="MODEL.onnx", help="export the personal model; or .safetensors")
    add = parser.add_argument_group("budget").add_argument
    add("--max-macs-fraction", type=_positive, metavar="F", help="share of the full model")
    add("--max-memory-mb", type=_positive, metavar="M", help="for the SDK and its worker")
    add("--max-round-seconds", type=_positive, metavar="S", help="training time a round")
    add("--max-upload-bytes", type=_whole(1), metavar="B", help="size of an update")
    add("--max-latency-ms", type=_positive, metavar="T", help="median time of a prediction")
    add("--max-file-bytes", type=_whole(1), metavar="B", help="size of the ONNX file")
    add("--threads", type=_whole(1), metavar="N", help="(half of the cores, at most 4)")
    add("--no-int8", action="store_true", help="never quantise")


def _predict(parser: Parser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("images", nargs="+", metavar="IMAGE")


def _evaluate(parser: Parser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("data", type=Path, metavar="DATA", help="class folders, a .csv or an .npz")


def _bench(parser: Parser) -> None:
    add = parser.add_argument
    _image_format(parser)
    add("--name", help="this device's name in the results (its host name)")
    add("--threads", type=_whole(1), metavar="N", help="(half of the cores, at most 4)")
    add("--seconds", type=_positive, default=45, metavar="S", help="of timing (%(default)s)")
    add("--out", type=Path, metavar="FILE.json", help="with the plot beside it (fedfit-bench.json)")
    add("--merge", type=Path, nargs="+", metavar="FILE.json", help="compare earlier results")
    add = parser.add_argument_group("real rounds").add_argument
    add("--url", help="a coordinator with which to time rounds as well")
    add("--token", metavar="JOIN_TOKEN", help="(FEDFIT_JOIN_TOKEN)")
    add("--data", type=Path, metavar="PATH", help="(noise, if the federation's name has 'bench')")
    add("--rounds", type=_whole(1), default=5, metavar="N", help="(%(default)s)")


def _simulate(parser: Parser) -> None:
    add = parser.add_argument
    add("scenario", type=Path, metavar="SCENARIO.toml")
    add("--data", type=Path, default=Path(), metavar="DIR", help="where data.path starts (here)")
    add(
        "--method", action="append", metavar="M", help="repeat it to compare; all: every one listed"
    )
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a method's setting")
    add("--seed", type=_whole(0, 2**31 - 1), metavar="S", help="(the scenario's)")
    add("--rounds", type=_whole(1), metavar="N", help="(the scenario's)")
    add("--out", type=Path, metavar="DIR", help="for results (fedfit-simulation/SCENARIO)")
    add("--fresh", action="store_true", help="start again, even if a run could be resumed")
    add("--workers", type=_whole(1, 4096), metavar="N", help="devices computed at once (all cores)")
    add("--backend", choices=("local", "ray"), default="local", help="(%(default)s)")
    add("--ray-address", metavar="ADDRESS", help="a Ray cluster (a Ray of its own on this machine)")


def _no_flags(parser: Parser) -> None:
    pass


_COMMANDS: dict[str, tuple[str, Callable[[Parser], None]]] = {
    "demo": ("run a whole federation on this machine", _demo),
    "serve": ("run the coordinator", _serve),
    "create": ("create a federation and print its join token", _create),
    "status": ("show the federations, or one in detail", _status),
    "download": ("save a federation's shared model", _download),
    "devices": ("list a federation's devices, or revoke one", _devices),
    "token": ("create, list and revoke tokens", _token),
    "backup": ("copy a coordinator's database to a file, even while it runs", _backup),
    "restore": ("fill a SQLite or PostgreSQL database from a backup", _restore),
    "join": ("take part in a federation from this device", _join),
    "predict": ("classify images with an exported model", _predict),
    "evaluate": ("measure an exported model's accuracy", _evaluate),
    "profile": ("show what this device has to offer", _no_flags),
    "bench": ("time training and prediction at every size on this device", _bench),
    "simulate": ("compare methods on a simulated fleet", _simulate),
    "doctor": ("check this installation, and say how to mend it", _no_flags),
}
