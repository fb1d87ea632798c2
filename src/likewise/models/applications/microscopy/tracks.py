"""Linking of spots across frames."""

import numpy as np

from likewise.numerics.arrays import Array


def link_tracks(frames: list[Array], max_step: float, gap: int) -> list[Array]:
    """Return the track of each spot, given the positions (spots, 2) in each of `frames`.

    Each frame is matched to the open tracks by minimising the squared displacement per frame, which
    is the maximum likelihood matching under diffusion. A track stays open for `gap` frames without
    a spot, and its search radius grows with the square root of the elapsed frames.
    """
    if len(frames) == 1:
        return [np.arange(len(frames[0]))]
    from scipy.optimize import linear_sum_assignment

    last_position, last_frame, labels = np.empty((0, 2)), np.empty(0, int), []
    for frame, positions in enumerate(frames):
        active = np.flatnonzero(frame - last_frame <= gap + 1)
        cost = np.sum((positions[:, None] - last_position[active]) ** 2, axis=-1) / (
            frame - last_frame[active]
        )
        spots, tracks = linear_sum_assignment(np.minimum(cost, max_step**2))
        is_matched = cost[spots, tracks] <= max_step**2
        label = np.full(len(positions), -1)
        label[spots[is_matched]] = active[tracks[is_matched]]
        new_count = int(np.sum(label < 0))
        label[label < 0] = len(last_frame) + np.arange(new_count)
        last_position, last_frame = (
            np.pad(last_position, ((0, new_count), (0, 0))),
            np.pad(last_frame, (0, new_count)),
        )
        last_position[label], last_frame[label] = positions, frame
        labels.append(label)
    return labels
