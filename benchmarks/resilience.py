"""`mixed-fleet` under attack, and with slow devices that drop out."""

from benchmarks.measuring import print_table
from benchmarks.simulated import percent, print_tables

ATTACK_SEED, STRAGGLER_SEED = 11, 10


def attacks(simulate):
    rows = []
    for name in ("clean", "clean-robust", "noise", "huge", "sign-flip", "quiet-sign-flip"):
        run = simulate("attacked-fleet", name, ATTACK_SEED)
        rows.append([name, *(percent([run], f"{k}_accuracy") for k in ("personal", "generic"))])
    print_table(
        f"One device in five attacks, seed {ATTACK_SEED}", ["", "Personal", "Generic"], rows
    )


def stragglers(simulate):
    rows = []
    for name in ("over-selected", "asynchronous"):
        run = simulate("straggling-fleet", name, STRAGGLER_SEED, with_curve=True)
        to_target = "never" if run.seconds_to_target is None else f"{run.seconds_to_target:,.0f}"
        accuracies = [percent([run], f"{kind}_accuracy") for kind in ("personal", "generic")]
        rows.append(
            [name, to_target, f"{run.simulated_seconds:,.0f}", *accuracies, run.usage.tasks]
        )
    headings = [
        "Rounds",
        f"Seconds to {run.target_accuracy:.0%}",
        "in all",
        "Personal",
        "Generic",
        "Tasks",
    ]
    print_table(f"Slow devices and dropouts, seed {STRAGGLER_SEED}", headings, rows)


print_tables(__doc__, attacks, stragglers)
