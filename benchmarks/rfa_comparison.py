"""The RFA paper's comparison: four methods against each kind and level of corruption.

    python benchmarks/rfa_comparison.py [--text PLAYS.txt]

The plot and the finished runs are kept under runs/benchmarks, and no run is repeated.
"""

import argparse
import functools
import itertools
import warnings

import numpy as np
from pool import FOLDER, print_table, results, spread

import fedjax_robust as fr

SEEDS, LEVELS = (0, 1, 2), (0.1, 0.25)
METHODS = {
    "fedavg": "Mean",
    "rfa": "RFA",
    "one_step_rfa": "One-step",
    "personalised_rfa": "Personalised",
}
IMAGES = "fashion-mnist"


def attacks_on(source):
    poison = "negate" if source == IMAGES else "reverse_text"
    return poison, "flip_labels", "gaussian", "omniscient"


def cases(source):
    return [("none", 0), *itertools.product(attacks_on(source), LEVELS)]


@functools.lru_cache(maxsize=1)
def setting(source, seed):
    """The model, the data, the method's settings and the run's."""
    if source == IMAGES:
        data = fr.data.load(source, clients=1000, partition="dirichlet:1.0", seed=seed)
        return fr.models.linear(10), data, {"lr": 0.05}, {"rounds": 100, "cohort": 100}
    # Of the rates 1, 2, 4 and 8, FedAvg did best with 4 on clean validation data.
    data = fr.data.load(source, window=20, min_examples=1000, max_test=10_000, seed=seed)
    local = {"lr": 4.0, "local_steps": 5, "batch_size": 16}
    return fr.models.lstm(data.classes, width=64), data, local, {"rounds": 80, "cohort": 20}


def corrupted(source, seed, method, attack, level):
    model, data, local, sizes = setting(source, seed)
    with warnings.catch_warnings(action="ignore"):  # divergence under attack is a result here
        result = fr.train(
            model,
            data,
            getattr(fr.methods, method)(**local),
            **sizes,
            eval_every=sizes["rounds"],
            attack=None if attack == "none" else getattr(fr.attacks, attack)(),
            corrupt=level,
            vote=False,
            seed=seed,
            progress=False,
        )
    return result.metrics.accuracy


def compare(tasks):
    runs = itertools.product(tasks.values(), SEEDS, METHODS)
    found = results(corrupted, [(*run, *case) for run in runs for case in cases(run[0])])

    def by_seed(source, method, attack, level):
        return [found[source, seed, method, attack if level else "none", level] for seed in SEEDS]

    for task, source in tasks.items():
        rows = (
            [f"`{case[0]}`", case[1], *(spread(by_seed(source, m, *case)) for m in METHODS)]
            for case in cases(source)
        )
        print_table([task, "Share", *METHODS.values()], rows)
    draw(tasks, by_seed)


def draw(tasks, by_seed):
    figure, panels = fr.plots.panels(4, len(tasks))
    shown = [(task, attack) for task, source in tasks.items() for attack in attacks_on(source)]
    levels = (0, *LEVELS)
    for axes, (task, attack) in zip(panels, shown, strict=True):
        for method, label in METHODS.items():
            values = 100 * np.array([by_seed(tasks[task], method, attack, at) for at in levels])
            axes.plot(levels, values.mean(1), "o-", label=label)
            axes.fill_between(levels, values.min(1), values.max(1), alpha=0.15)
        axes.set(title=f"{task}: {attack}", xlabel="corrupted share", ylabel="test accuracy, %")
    panels[0].legend(frameon=False)
    figure.savefig(FOLDER / "rfa-comparison.png", dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", help="adds a task: a play, or a text data set's name")
    text = parser.parse_args().text
    compare({"Fashion-MNIST": IMAGES} | ({"Shakespeare": text} if text else {}))
