import argparse

from fedfit.admin_commands import connect
from fedfit.terminal import format_bytes, say, say_json
from fedfit_export import Predictor


def run(arguments: argparse.Namespace) -> None:
    out = connect(arguments).download(
        arguments.name,
        arguments.out,
        version=arguments.version,
        rung=arguments.rung,
        macs_fraction=arguments.max_macs_fraction,
        max_macs=arguments.max_macs,
        max_parameters=arguments.max_parameters,
        max_bytes=arguments.max_file_bytes,
    )
    facts: dict[str, object] = {"out": str(out), "bytes": (size := out.stat().st_size)}
    text = f"Wrote {out} ({format_bytes(size)})"
    if out.suffix.lower() == ".onnx":
        info = Predictor(out).info
        facts |= info.model_dump(include={"version", "parameters", "macs", "trained"})
        text += f": version {info.version}, {info.parameters:,} parameters" + ", untrained" * (
            not info.trained
        )
    say_json(facts) if arguments.json else say(text)
