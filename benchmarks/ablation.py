"""What each part of the default plan is worth: `python -m benchmarks.ablation --data DIR`."""

import keras_gabor as kg
from benchmarks import starts
from benchmarks.harness import Harness, table
from keras_gabor import steps

DEFAULT = kg.Plan.from_preset("gabor")
# Each plan leaves out one part, and runs on the workloads where that part acts most.
PLANS = {
    "no_gabors": (DEFAULT.replace(stem=None), ("plain", "waveform_300")),
    "no_calibration": (DEFAULT.replace(calibrate=False), ("plain", "mixer")),
    "no_decorrelation": (DEFAULT.replace(decorrelate=False), ("plain", "waveform_300")),
    "no_normalized_gain": (
        DEFAULT.with_steps(
            steps.CalibrateStem(normalized_gain=1), steps.FitHiddenFilters(normalized_gain=1)
        ),
        ("resnet", "mixer"),
    ),
    "no_hidden_filters": (DEFAULT.replace(num_hidden=0), ("plain", "resnet")),
    "no_hidden_dense": (DEFAULT.without_steps(steps.FitHiddenDense), ("plain",)),
    "no_depthwise": (DEFAULT.without_steps(steps.DrawDepthwise), ("mixer",)),
    "no_passed_channels": (DEFAULT.without_steps(steps.PassChannels), ("mixer",)),
    "no_attention": (DEFAULT.without_steps(steps.MimicAttention), ("transformer",)),
    "no_positions": (DEFAULT.without_steps(steps.DrawPositions), ("transformer",)),
    "no_head": (DEFAULT.without_steps(steps.FitHead), ("plain", "unet")),
}


def main() -> None:
    ablated = {name: starts.from_plan(plan) for name, (plan, _) in PLANS.items()}
    results, rows = starts.Results(Harness(__doc__), starts.STARTS | ablated), []
    for name, (_, workloads) in PLANS.items():
        for workload in workloads:
            if rate := results.best_rate(workload, "initialize"):
                whole, less = (results.run(workload, s, 0, rate) for s in ("initialize", name))
                rows.append([name, workload, less and f"{less['test'] - whole['test']:+.1f}"])
    table("Change in the test score, with one seed", ["Plan", "Workload", "Points"], rows)


if __name__ == "__main__":
    main()
