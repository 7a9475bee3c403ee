"""Deal whole-model times into folds, so that all those of a source, a family or a chip fall in one."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MOST_FOLDS = 5


def grouped_folds(groups: Sequence[str], fit_names: Sequence[str]) -> NDArray[np.intp]:
    """Each row's fold. The largest group goes first, to the fold that has least of its runtimes' rows."""
    in_fit = np.array(fit_names)[:, None] == np.unique(fit_names)
    loads, folds = np.zeros((MOST_FOLDS, in_fit.shape[1])), np.zeros(len(groups), np.intp)
    for group, _ in Counter(groups).most_common():
        rows = np.array(groups) == group
        shares = in_fit[rows].sum(axis=0) / in_fit.sum(axis=0)
        folds[rows] = fold = np.lexsort((loads.sum(axis=1), loads @ shares))[0]
        loads[fold] += shares
    return folds
