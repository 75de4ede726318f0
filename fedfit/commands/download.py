import argparse

from fedfit.commands._admin import connect
from fedfit.terminal import format_bytes, say, say_json
from fedfit_core.admin import ModelRequest
from fedfit_export import Predictor


def run(arguments: argparse.Namespace) -> None:
    wanted = {key: getattr(arguments, key) for key in ModelRequest.model_fields}
    out = connect(arguments).download(arguments.name, arguments.out, **wanted)
    size = out.stat().st_size
    facts: dict[str, object] = {"out": str(out), "bytes": size}
    text = f"Wrote {out} ({format_bytes(size)})"
    if out.suffix.lower() == ".onnx":
        info = Predictor(out).info
        facts |= info.model_dump(include={"version", "parameters", "macs", "trained"})
        text += f": version {info.version}, {info.parameters:,} parameters"
        text += "" if info.trained else ", untrained"
    if arguments.json:
        say_json(facts)
    else:
        say(text)
