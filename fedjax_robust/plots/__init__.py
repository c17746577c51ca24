"""Figures of one or many runs, drawn with matplotlib.

`runs` is a `Result`, the rows of a sweep, or the path of a run folder, a sweep folder or a folder
of those; a list of any of these; or a mapping that gives them labels. Runs whose settings differ
only in the seed form one group. Results may differ in their data, so they form one only under a
label, as in `{"RFA": [first, second]}`.

Each function draws on `ax`, or else on a new figure that pyplot never sees, and returns a `Plot`.
"""

from fedjax_robust.plots._canvas import Plot, panels
from fedjax_robust.plots._clients import client_scores, influence
from fedjax_robust.plots._curves import learning_curves, traffic
from fedjax_robust.plots._routing import routing_matrix

__all__ = [
    "Plot",
    "client_scores",
    "influence",
    "learning_curves",
    "panels",
    "routing_matrix",
    "traffic",
]
