"""The figures that the library is meant to reach."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from .cases import EAGER_SETS, EVERYDAY_MODULES
from .report import Result, counts_in_mean, format_table


class Target(NamedTuple):
    figure: str
    statistic: Callable[[list[float]], float]
    bound: float  # the most for `max` and for a figure over another, else the least
    only_case: str | None = None
    without_case: str | None = None
    only_sets: bool = False
    # A case whose step takes at most this many times its floor is left out.
    floor_margin: float = 0


OF_THE_SETS = [
    Target("forward_vs_fbgemm", geometric_mean, 1.35, only_sets=True),
    Target("forward_vs_fbgemm", min, 0.97, only_sets=True),
    Target("sgd_step_vs_fbgemm", geometric_mean, 2.1, only_sets=True),
    Target("sgd_step_vs_fbgemm", min, 1.55, only_sets=True),
]
TARGETS = {
    "suite": [
        Target("step_vs_cuembed", geometric_mean, 2.5),
        Target("step_vs_cuembed", min, 1.75, only_case="headline"),
        Target("step_vs_cuembed", min, 1.3),
        Target("forward_vs_fastest", min, 0.97),
        Target("forward_vs_fastest", geometric_mean, 1.05, without_case="ragged"),
        Target("forward_vs_cuembed", min, 12, only_case="ragged"),
        Target("step_pointer_vs_cuembed", geometric_mean, 1.4),
        Target("step_pointer_vs_cuembed", min, 1),
        Target("ours_error_over_rounding", max, 1.1),
        # The chunks' carries take up to 9 MB, and a few more are allowed beside them.
        Target("ours_scratch_excess_mb", max, 12),
    ],
    "sweep": [Target("step_vs_cuembed", geometric_mean, 2.3), Target("step_vs_cuembed", min, 1.3)],
    "drawn": [
        Target("step_vs_cuembed", min, 1.4, floor_margin=1.15),
        Target("forward_vs_cuembed", min, 0.93),
    ],
    "offsets": [Target("forward_over_fixed", geometric_mean, 1.2)],
    "train": [
        Target("sgd_step_vs_fbgemm", geometric_mean, 2.3),
        Target("sgd_step_vs_fbgemm", min, 1.25),
        Target("rowwise_step_vs_fbgemm", geometric_mean, 1.8),
        Target("rowwise_step_vs_fbgemm", min, 1.25),
        *OF_THE_SETS,
    ],
    "sets": OF_THE_SETS,
    "eager": [
        Target("training_vs_fbgemm", geometric_mean, 1.8),
        Target("training_vs_fbgemm", min, 1.3),
        Target("inference_vs_fbgemm", min, 1.1),
        # These two count on the kernels reaching the targets of the sets.
        Target("training_vs_fbgemm", geometric_mean, 2.4),
        Target("training_vs_fbgemm", min, 1.6),
    ],
    "modules": [
        *(
            Target("training_over_bare", max, 1.5 if case.sparse else 1.15, only_case=case.name)
            for case in EVERYDAY_MODULES
            if case.is_small
        ),
        Target("inference_vs_torch", min, 0.95),
    ],
    "cpu": [
        Target("forward_vs_torch", geometric_mean, 1.1),
        Target("forward_vs_torch", min, 0.85),
        Target("step_vs_torch", geometric_mean, 3),
    ],
    "autograd": [
        Target("sparse_step_vs_torch", geometric_mean, 6),
        Target("sparse_step_vs_torch", min, 1),
        Target("dense_step_vs_torch", geometric_mean, 1.5),
        Target("dense_step_vs_torch", min, 1),
    ],
    "jax": [
        Target("sgd_step_vs_jax", geometric_mean, 2),
        Target("looped_step_vs_jax", geometric_mean, 2),
    ],
    "group_jagged_gemv": [
        Target("select_vs_fbgemm", min, 5, only_case="width-4"),
        Target("select_vs_fbgemm", min, 3, only_case="width-16"),
        Target("select_vs_fbgemm", min, 1.7, only_case="width-128"),
        Target("select_add_vs_fbgemm", geometric_mean, 1.5),
        Target("dense_to_jagged_vs_fbgemm", min, 1.55, only_case="jagged"),
        Target("dense_to_jagged_vs_torch", min, 1.55, only_case="jagged"),
        Target("jagged_to_dense_vs_fbgemm", min, 1.2, only_case="jagged"),
        Target("jagged_to_dense_vs_torch", min, 1.2, only_case="jagged"),
        Target("small_vs_cublas", min, 1.9),
        Target("large_vs_cublas", min, 1),
    ],
}


def verdicts(set_name: str, results: list[Result]) -> Iterator[str]:
    """A line for each target that was measured."""
    for target in TARGETS.get(set_name, []):
        figure, statistic, bound, only_case, without_case, only_sets, margin = target
        chosen = [r for r in results if only_case in (None, r.case) and figure in r.figures]
        chosen = [r for r in chosen if r.case != without_case]
        if margin:
            chosen = [r for r in chosen if r.figures["step_over_floor"] > margin]
        if only_sets:
            chosen = [r for r in chosen if r.case in {case.name for case in EAGER_SETS}]
        if statistic is geometric_mean:
            chosen = [r for r in chosen if counts_in_mean(figure, r.case)]
        if chosen:
            found = statistic([r.figures[figure] for r in chosen])
            met = found <= bound if "_over_" in figure or statistic is max else found >= bound
            what = f"{figure}, {only_case or statistic.__name__}".replace("_", " ")
            what += f" without {without_case}" if without_case else ""
            what += " of the four sets" if only_sets else ""
            what += f" of the cases over {margin} times their floor" if margin else ""
            yield f"{'met' if met else 'MISSED':7}{what}: {found:.2f}, target {bound}"


def conclude(set_name: str, results: list[Result], is_whole_set: bool) -> int:
    """Prints the table and, for a whole set that passed, the verdicts. Returns the exit status."""
    print(format_table(results, with_cases=True))
    has_failed = any(result.failures for result in results)
    if is_whole_set and not has_failed:
        print(*verdicts(set_name, results), sep="\n")
    return int(has_failed)
