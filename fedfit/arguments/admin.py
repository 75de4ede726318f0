"""The flags of the admin commands."""

import argparse
from functools import partial
from pathlib import Path

from fedfit.arguments.common import (
    DATA,
    DEFAULT_PORT,
    Parser,
    authority,
    image_format,
    input_kind,
    json_flag,
    listed,
    positive,
    resize_rule,
    share,
    table_hints,
    whole,
)


def _admin(parser: Parser) -> None:
    parser.add_argument("--url", help=f"the coordinator (FEDFIT_URL, or port {DEFAULT_PORT} here)")
    authority(parser)


def federation(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help="the federation")
    _admin(parser)


def _config(parser: Parser) -> None:
    meaning = "keys named as the flags are; a flag wins over its key"
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help=meaning)


def _newest(parser: Parser) -> None:
    meaning = "the newest N; 0: all (%(default)s)"
    parser.add_argument("--limit", type=whole(0), default=20, metavar="N", help=meaning)


def _consent(parser: Parser) -> None:
    parser.add_argument("--yes", action="store_true", help="do not ask first")


def _policy(parser: Parser) -> None:
    add = parser.add_argument_group("rounds").add_argument
    add("--rounds", type=whole(1), metavar="N", help="finish after N rounds (never)")
    add(
        "--updates-per-round",
        type=whole(1),
        metavar="K",
        help="that close a round (one from each device present)",
    )
    add("--quorum", type=whole(1), metavar="Q", help="fewest updates that close a round (1)")
    add("--deadline-seconds", type=positive, metavar="S", help="a round's longest wait (300)")
    add("--over-selection", type=float, metavar="F", help="spare places, as a share of K (0)")
    add("--max-staleness", type=whole(1), metavar="N", help="in asynchronous rounds (10)")
    add("--patience", type=whole(0), metavar="N", help="rest after N rounds with no gain (20)")
    add("--keep-rounds", type=whole(0), metavar="N", help="delete older tasks; 0: never (1000)")
    add = parser.add_argument_group("protection from bad updates").add_argument
    add("--clip", type=float, metavar="F", help="largest change, in times the median; 0: off (5)")
    add(
        "--discard",
        type=float,
        metavar="F",
        help="leave out a change past F times the median (off)",
    )
    add(
        "--max-weight", type=float, metavar="F", help="most images counted, in times the median (5)"
    )
    add("--average", choices=("mean", "trimmed", "median"), help="of each coordinate (mean)")
    add("--trim", type=positive, metavar="F", help="the share dropped at each end (0.2)")


def create(parser: Parser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="of the new federation")
    _config(parser)
    add("--classes", type=listed, metavar="a,b,c", help="or data from which to read them")
    add("--preset", choices=("photos",), help="a pre-trained network and settings for a few photos")
    image_format(parser, "; timm/NAME; or your own, as package.module:factory")
    resize_rule(parser)
    input_kind(parser)
    add(
        "--sizes",
        type=listed,
        metavar="1,1/2,...",
        help="shares of the full model's computation (halving to 1/32)",
    )
    add("--method", help="how devices learn together (fedfit); head needs no torch")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a method's setting")
    add("--seed", type=whole(0), metavar="S", help="for initial weights and batches (0)")
    add("--join-token-days", type=float, metavar="D", help="until it expires; 0: never (30)")
    add("--join-token-uses", type=whole(1), metavar="N", help="devices that it admits (any number)")
    add("--asynchronous", action="store_true", default=None, help="late updates count later")
    _admin(parser)
    add = parser.add_argument_group("privacy").add_argument
    meaning = "differential privacy for each image; lower is stronger, and 3 is usual"
    add("--epsilon", type=positive, metavar="E", help=meaning)
    meaning = "the coordinator sees only sums of three devices or more"
    add("--secure-aggregation", action="store_true", default=None, help=meaning)
    _policy(parser)
    add = parser.add_argument_group("pre-trained and own models").add_argument
    add("--weights", metavar="FILE|NAME", help="a weights file, or a name on Hugging Face")
    add("--calibration", type=Path, metavar="PATH", help="photos to rank channels on; not uploaded")
    add(
        "--pretrained",
        action=argparse.BooleanOptionalAction,
        help="whether it is trained already (told from the model)",
    )
    add("--freeze", type=listed, metavar="LAYER,...", help="not to train; body: all but the head")
    add("--batch-norm", choices=("fixed", "shared"), help="its statistics (fixed if pre-trained)")
    add("--mean", type=listed, metavar="R,G,B", help="of pixels in 0..1 (the weights' own)")
    add("--std", type=listed, metavar="R,G,B", help="their standard deviation")
    table_hints(parser)


def change(parser: Parser) -> None:
    federation(parser)
    _config(parser)
    parser.add_argument("--no-end", action="store_true", help="remove --rounds")
    parser.add_argument("--every-device", action="store_true", help="remove --updates-per-round")
    _policy(parser)


def classes(parser: Parser) -> None:
    federation(parser)
    add = partial(parser.add_argument, type=listed, action="extend", default=[])
    add("--add", metavar="a,b", help="new classes, or removed ones to bring back")
    add("--rename", metavar="old=new", help="folders under the old name still count")
    add("--remove", metavar="c,d", help="devices keep their photos, and leave them out")
    _consent(parser)


def extend(parser: Parser) -> None:
    federation(parser)
    parser.add_argument("rounds", type=whole(1), metavar="ROUNDS", help="how many to add")


def delete(parser: Parser) -> None:
    federation(parser)
    _consent(parser)


def status(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="one federation, in detail")
    parser.add_argument("--watch", action="store_true", help="follow it until it finishes")
    _admin(parser)


def rounds(parser: Parser) -> None:
    federation(parser)
    parser.add_argument("number", nargs="?", type=whole(1), metavar="ROUND", help="its updates")
    _newest(parser)


def versions(parser: Parser) -> None:
    federation(parser)
    _newest(parser)


def version(parser: Parser) -> None:
    federation(parser)
    parser.add_argument(
        "version", type=whole(0), metavar="VERSION", help="as `fedfit versions` lists it"
    )


def final_for_version(parser: Parser) -> None:
    version(parser)
    _consent(parser)


def validation(parser: Parser) -> None:
    federation(parser)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--data", type=Path, metavar="PATH", help=f"{DATA}; uploaded")
    add("--remove", action="store_true", help="delete the set and its scores")
    table_hints(parser)


def download(parser: Parser) -> None:
    federation(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="ending in .onnx or .safetensors")
    add("--version", type=whole(0), metavar="V", help="any that is kept (the latest)")
    add("--rung", type=whole(0), metavar="R", help="exactly this size, from 0 for the full one")
    add = parser.add_argument_group("limits; the largest trained size within them").add_argument
    add("--max-macs-fraction", type=share, metavar="F", help="share of the full model")
    add("--max-macs", type=whole(1), metavar="N", help="multiply-accumulates a prediction")
    add("--max-parameters", type=whole(1), metavar="N", help="weights in the model")
    add("--max-file-bytes", type=whole(1), metavar="B", help="size of the file")


def devices(parser: Parser) -> None:
    federation(parser)
    meaning = "the first N; 0: all (%(default)s)"
    parser.add_argument("--limit", type=whole(0), default=200, metavar="N", help=meaning)
    parser.add_argument("--search", metavar="TEXT", help="a part of the name")
    parser.add_argument(
        "--state", choices=("training", "waiting", "idle", "revoked"), help="list only these"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--show", type=whole(1), metavar="ID", help="one device's profile and budget")
    add("--revoke", type=whole(1), metavar="ID", help="shut this device out")
    add("--erase", type=whole(1), metavar="ID", help="delete all that is stored of it")
    _consent(parser)


def audit(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="of one federation")
    _newest(parser)
    _admin(parser)


def token(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, help="what to do")
    summaries = {"create": "make a token", "list": "list the tokens", "revoke": "end a token"}
    create, listing, revoke = (
        actions.add_parser(name, help=summary, description=summary)
        for name, summary in summaries.items()
    )
    add = create.add_argument
    add("role", choices=("admin", "read", "join"), help="what it allows")
    add("--federation", metavar="NAME", help="of a join token")
    add("--label", help="to recognise it in the list")
    add("--days", type=float, help="until it expires; 0: never (30 for a join token, else never)")
    add("--max-uses", type=whole(1), metavar="N", help="devices that a join token admits")
    revoke.add_argument("id", type=whole(1), metavar="ID", help="from the list")
    for action in (create, listing, revoke):
        _admin(action)
        json_flag(action)
