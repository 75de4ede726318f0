"""The SDK's peak memory with the built-in CNN at 32 x 32 x 3, in a base install and with torch.

python -m benchmarks.footprint BASE_PYTHON, where BASE_PYTHON has only `pip install .`
"""

import sys

from benchmarks.harness import coordinator_and_folder, federation_request, run_app, write_images
from benchmarks.measuring import scaled

base_python = sys.argv[1]
print("| Peak resident MiB | App | Worker | Sum | Libraries counted once |\n|---|---|---|---|---|")
with coordinator_and_folder() as (coordinator, folder):
    request = federation_request("footprint", 32)
    federation = coordinator.admin.create(**request.model_dump(exclude_unset=True))
    data = write_images(folder / "images.npz", 2000)
    torch_free = {"python": base_python, "again": True}
    cases = [
        ("Trains the full size for 10 rounds", scaled(10, 1), {}, {"python": base_python}),
        (
            "Trains within a budget of 220 MiB",
            scaled(5, 1),
            {"memory_mb": 220},
            {"python": base_python},
        ),
        ("With torch: trains the full size", scaled(10, 1), {}, {"engine": "torch"}),
        (
            "Joins, prunes to a latency, predicts",
            0,
            {"latency_ms": scaled(0.12, 100)},
            {"python": base_python},
        ),
        ("Personalises the full size while serving", 0, {}, torch_free),
        (
            "Prunes to 0.7 of the MACs while serving",
            0,
            {"macs_fraction": 0.7},
            torch_free,
        ),
        ("Quantises to 200 kB while serving", 0, {"file_bytes": 200_000}, torch_free),
    ]
    for index, (label, rounds, budget, options) in enumerate(scaled(cases, cases[::2])):
        run = run_app(federation, folder / str(index), data, rounds, budget, **options)
        peaks = (f"{run[f'{key}_mib']:.0f}" for key in ("app", "worker", "together", "physical"))
        print(f"| {label} | {' | '.join(peaks)} |", flush=True)
