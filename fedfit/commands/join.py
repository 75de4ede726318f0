import argparse
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from statistics import median

from edge_sdk import (
    Budget,
    BudgetError,
    Device,
    InputError,
    ModelInfo,
    Predictor,
    RoundReport,
    Status,
    TrainingResult,
    UnreachableError,
    WaitTimeoutError,
)
from edge_sdk.state.served_model import require_known_format
from fedfit.commands._data import optional_data
from fedfit.commands._status_line import StatusLine
from fedfit.terminal import (
    format_bytes,
    format_estimate,
    format_size,
    live_line,
    note,
    say_facts,
    say_json,
)
from fedfit_core.messages.admin import Estimate
from fedfit_core.support.wording import amount
from fedfit_export.predictor import time_predictions

# A run may never end.
_ROUNDS_REPORTED = 1000


def run_join(arguments: argparse.Namespace) -> None:
    budget = Budget(
        macs_fraction=arguments.max_macs_fraction,
        memory_mb=arguments.max_memory_mb,
        round_seconds=arguments.max_round_seconds,
        upload_bytes=arguments.max_upload_bytes,
        latency_ms=arguments.max_latency_ms,
        file_bytes=arguments.max_file_bytes,
        threads=arguments.threads,
        int8=not arguments.no_int8,
    )
    if arguments.out and arguments.out.is_dir():
        raise InputError(f"--out names a file, and {arguments.out} is a folder")
    if arguments.out:
        require_known_format(arguments.out)
    rounds = deque[RoundReport](maxlen=_ROUNDS_REPORTED)
    exported: ModelInfo | None = None

    def on_round(report: RoundReport) -> None:
        rounds.append(report)
        note(_describe_round(report))

    def on_status(status: Status) -> None:
        nonlocal exported
        print_status(status)
        # An app that reads the file should not have to wait for a run that may never end.
        if arguments.out and status.model and status.model is not exported:
            exported = status.model
            device.export(arguments.out)

    with (
        live_line() as show,
        Device(
            arguments.url,
            token=arguments.token or os.environ.get("FEDFIT_JOIN_TOKEN"),
            state_dir=arguments.state,
            name=arguments.name,
            share_host_name=not arguments.no_host_name,
            budget=budget,
            ca_file=arguments.ca_file,
            max_celsius=arguments.max_celsius or "auto",
            min_battery_percent=arguments.min_battery_percent,
            lean=arguments.lean,
            engine=arguments.engine,
            max_epsilon=arguments.max_epsilon,
            require_secure_aggregation=arguments.require_secure_aggregation,
            on_status=on_status,
            on_round=on_round,
        ) as device,
    ):
        print_status = StatusLine(show)
        if arguments.rejoin:
            device.rejoin()
        try:
            result = device.train(
                optional_data(arguments), rounds=arguments.rounds, timeout=arguments.timeout
            )
        except (KeyboardInterrupt, SystemExit, WaitTimeoutError, UnreachableError):
            # A federation with no last round ends no other way.
            if arguments.out and (model := device.status.model):
                device.export(arguments.out)
                note(f"Wrote the model in use, from version {model.version}, to {arguments.out}")
            raise
        except BudgetError as error:
            flag = "--max-" + error.field.replace("_", "-")
            raise InputError(str(error).replace(f"{error.field}=", f"{flag} ")) from error
        out = device.export(arguments.out) if arguments.out else None
        total = device.status.rounds_trained
    if not result.model.trained:
        note("warning: nobody has trained this model yet, so it knows little or nothing")
    elif rounds and sum(rounds[-1].widths.values()) > sum(result.model.widths.values()):
        note(
            "The model in use is smaller than the one trained: a larger size takes over once it is "
            "trained enough, meets the serving budget and does as well on the hold-out."
        )
    if result.caution:
        note(f"warning: {result.caution}")
    if arguments.json:
        say_json(_as_json(result, rounds, total, out))
    else:
        _show(result, total, out)


def _describe_round(report: RoundReport) -> str:
    work = f"loss {report.loss:.3f}" if report.steps else f"summed {amount(report.images, 'image')}"
    if not report.download_bytes:
        work = "no new images"
    return (
        f"round {report.round}: {format_size(report.macs_fraction)}, {work}, "
        f"{report.training_seconds:.1f} s, sent {format_bytes(report.upload_bytes)}"
        + ("" if report.accepted else " (it did not count)")
    )


def _as_json(
    result: TrainingResult, rounds: Iterable[RoundReport], total: int, out: Path | None
) -> dict[str, object]:
    return result.model.model_dump(mode="json") | {
        "rounds_trained": result.rounds_trained,
        "rounds_trained_total": total,
        "federation_finished": result.federation_finished,
        "hold_out_accuracy": result.hold_out_accuracy,
        "hold_out_images": result.hold_out_images,
        "hold_out_interval": result.hold_out_interval,
        "engine": result.engine,
        "macs_fraction": result.macs_fraction,
        "privacy": result.privacy.model_dump(),
        "epsilon_spent": result.epsilon_spent,
        "images": result.images,
        "images_skipped": len(result.skipped),
        "skipped": result.skipped,
        "out": str(out) if out else None,
        "rounds": [asdict(report) for report in rounds],
    }


def _describe_model(result: TrainingResult, out: Path | None) -> str:
    facts = [f"{result.model.parameters:,} parameters"]
    facts += ["in 8-bit numbers"] if result.model.precision == "int8" else []
    if out and out.suffix.lower() == ".onnx":
        facts.append(f"{median(time_predictions(Predictor(out), 0.05)):.3g} ms a prediction")
    return f"{format_size(result.macs_fraction)}: {', '.join(facts)}"


def _show(result: TrainingResult, total: int, out: Path | None) -> None:
    model = result.model
    facts = {
        "federation": f"{model.federation}, version {model.version}",
        "rounds trained": f"{result.rounds_trained} in this run, {total} in all",
        "images": f"{result.images} used, {len(result.skipped)} skipped",
        "model": _describe_model(result, out),
    }
    facts["protection"] = result.privacy.describe()
    if result.epsilon_spent is not None:
        facts["epsilon spent"] = f"{result.epsilon_spent:g} of {result.privacy.epsilon:g}"
    if result.rounds_trained and result.engine:
        facts["engine"] = result.engine
    if estimate := Estimate.of(result.hold_out_accuracy, result.hold_out_images):
        facts["hold-out accuracy"] = format_estimate(estimate)
    if out:
        facts["exported"] = f"{out} ({format_bytes(out.stat().st_size)})"
    say_facts(facts)
