"""Choose the tasks that are most worth measuring on a new device."""

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.preprocessing import minmax_scale

from cdmpp.predictor.ast.compact import Floats
from cdmpp.predictor.inputs import Inputs


def sample_tasks(programs: Inputs, tasks: NDArray[np.int64], count: int, seed: int) -> list[int]:
    """`tasks` has the task of each program. No latency is read."""
    return nearest_to_clusters(minmax_scale(programs.leaves.reshape(len(programs), -1)), tasks, count, seed)


def nearest_to_clusters(
    points: Floats, tasks: NDArray[np.int64], count: int, seed: int, weights: NDArray[np.float64] | None = None
) -> list[int]:
    """CDMPP's rule: cluster the points, and give each cluster, largest first, its nearest task that is still free."""
    names, members = np.unique(tasks, return_inverse=True)
    if count >= len(names):
        return [int(name) for name in names]
    clusters = KMeans(count, n_init=1, random_state=seed).fit(points, sample_weight=weights)
    distances, sizes = clusters.transform(points), np.bincount(members)
    chosen: list[int] = []
    for cluster in np.argsort(-np.bincount(clusters.labels_, minlength=count), kind="stable"):
        mean = np.bincount(members, distances[:, cluster]) / sizes
        mean[chosen] = np.inf
        chosen.append(int(mean.argmin()))
    return [int(name) for name in names[chosen]]
