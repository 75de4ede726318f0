"""Sound and motion: accuracy beside training alone, and the time of one prediction."""

from statistics import fmean

import numpy as np

from benchmarks.measuring import interleaved, print_table, scaled
from benchmarks.simulated import percent, print_tables

SEEDS = scaled((10, 11, 12), (10,))
# The defaults were chosen on these people's later sessions, and on no other test recording.
TUNED_ON = {f"person{number:02}" for number in (7, 14, 16, 21, 25, 28, 29, 30)}


def _all_train(scenario):
    """Training alone needs no federation, so nobody is late for it."""
    tiers = tuple(
        tier.model_copy(update={"devices": (*tier.devices, *tier.latecomers), "latecomers": ()})
        for tier in scenario.tiers
    )
    return scenario.model_copy(update={"tiers": tiers})


def _with_clips(scenario):
    split = scenario.split.model_copy(update={"latecomer_images_a_class": 3})
    return scenario.model_copy(update={"split": split})


def _mean_over(names):
    return lambda run: fmean(one.accuracy for one in run.devices if one.name in names)


def motion(simulate):
    runs = {"fedfit": [simulate("motion", "fedfit", seed) for seed in SEEDS]}
    runs["Alone"] = [simulate("motion", "local", seed, change=_all_train) for seed in SEEDS]
    devices = runs["fedfit"][0].devices
    members = {one.name for one in devices if not one.is_latecomer}
    groups = (members, members - TUNED_ON, {one.name for one in devices} - members)
    rows = [[name, *(percent(own, _mean_over(g)) for g in groups)] for name, own in runs.items()]
    print_table(f"motion, seeds {SEEDS}", ["", "Members", "Not tuned on", "Latecomers"], rows)


def sound(simulate):
    runs = [simulate("spoken-digits", "fedfit", seed) for seed in SEEDS]
    with_clips = [simulate("spoken-digits", "fedfit", seed, change=_with_clips) for seed in SEEDS]
    alone = [simulate("spoken-digits", "local", seed) for seed in SEEDS]
    newcomer = (percent(own, "latecomer_accuracy") for own in (runs, with_clips))
    rows = [
        ["fedfit", percent(runs, "personal_accuracy"), *newcomer],
        ["Alone", percent(alone, "personal_accuracy"), "-", "-"],
    ]
    headings = ["", "All ten words", "New speaker", "With 3 clips a word"]
    print_table(f"spoken-digits, seeds {SEEDS}", headings, rows)


def latency(simulate):
    import torch

    from edge_sdk.engines.torch.network import standalone_module
    from fedfit_core.creation import NewFederation
    from fedfit_core.model.blueprint import initial_model
    from fedfit_core.model.folding import fold
    from fedfit_export import Predictor
    from fedfit_export.graph import export_onnx
    from fedfit_export.metadata import Provenance
    from tests.support.signals import eager_front_end

    torch.set_num_threads(1)
    rows = []
    for keys in ({"input": "sound"}, {"input": "motion", "channels": 6}):
        spec = NewFederation(name="timed", classes=list("abcdefghij"), **keys).to_spec()
        model, image = fold(initial_model(spec.blueprint, 0)), spec.blueprint.image
        predictor = Predictor(export_onnx(model, Provenance(classes=spec.classes)))
        samples = np.random.default_rng(0).standard_normal(image.shape, np.float32)
        module, front_end = standalone_module(model), eager_front_end(image)

        @torch.inference_mode()
        def eager(module=module, front_end=front_end, samples=samples):
            return module(front_end(torch.from_numpy(samples[None]))).softmax(1)[0].tolist()

        assert np.allclose(eager(), predictor.predict(samples).probabilities, atol=1e-4)
        runs = {"fedfit": lambda p=predictor, s=samples: p.predict(s), "torch": eager}
        own, other = interleaved(runs, turns=30, repeats=scaled(100, 1)).values()
        rows.append([keys["input"], f"{1e3 * own:.3f}", f"{1e3 * other:.3f}", f"{other / own:.1f}"])
    print_table("One prediction, in ms", ["", "fedfit", "torch eager", "Times faster"], rows)


print_tables(__doc__, motion, sound, latency)
