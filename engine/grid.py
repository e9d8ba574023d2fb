"""GRID clustering (Schikuta 1996): clusters from the densities of a grid file's buckets.

Buckets are taken by falling density. One that touches no earlier bucket starts a cluster, so each
cluster starts at the densest bucket left; any other is absorbed by its densest neighbour. Where a
bucket touches two clusters they merge, and the merges are the dendrogram. The paper leaves the cut
to the reader. Here a peak stays a cluster when it is `contrast` times as dense as the bucket where
it merges (its persistence, after Chazal, Guibas, Oudot and Skraba 2013).

Ties go to the bucket with the smallest corner. Time is that of building the grid file, and one
pass over the labels. Memory is a few hundred bytes a bucket.
"""

import math

import numpy as np

from shoal.engine.access import Source
from shoal.engine.arrays import Array, Floats, Ints
from shoal.engine.disjoint_set import find, unite
from shoal.engine.errors import InputError
from shoal.engine.features import Space
from shoal.engine.jit import kernel
from shoal.engine.labels import NOISE, SKIPPED, TREE_NODE, Labels, code_of
from shoal.engine.workspace import Workspace

MOST_AXES = 8

_LEAST_BUCKET = 4
_USUAL_BUCKETS = 1 << 12
_MOST_BUCKETS = 1 << 16


def grid_clusters(
    workspace: Workspace, space: Space, source: Source, contrast: float, bucket_size: int | None,
    min_cluster_size: int | None,
) -> Labels:  # fmt: skip
    if space.axes > MOST_AXES:
        raise InputError(f"grid takes at most {MOST_AXES - space.grouped} features")
    size = bucket_size or _default_size(source)
    buckets = source.buckets(size)
    workspace.progress.stage("Clustering")
    boxes, bucket_of = np.unique(
        np.hstack([buckets.lows, buckets.highs]), return_inverse=True, axis=0
    )
    lows, highs = np.hsplit(boxes, 2)
    weights = np.bincount(bucket_of, buckets.weights, len(boxes)).astype(float)
    densities = _densities(space, lows, highs, weights)
    order = np.argsort(-densities, kind="stable")
    lows, highs, weights, densities = lows[order], highs[order], weights[order], densities[order]

    pairs = source.touching(lows, highs)
    pairs = pairs[pairs[:, 1] < pairs[:, 0]]
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    peaks, clusters, merged, tops = (np.arange(len(boxes)) for _ in range(4))
    merges = np.empty((len(boxes), 3), np.int64)
    count = _flood(pairs, densities, math.log(contrast), peaks, clusters, merged, tops, merges)
    sizes = np.bincount(clusters, weights, len(boxes))
    least = min_cluster_size or min(size, math.ceil(weights.sum()))
    parts = np.where(sizes[clusters] >= least, clusters, NOISE)

    codes = np.append(code_of(SKIPPED), code_of(parts)[np.argsort(order)][bucket_of])
    for start, pages in buckets.pages.windows():
        buckets.pages.write(start, codes[pages])
    spacings = np.exp(-densities / space.dimensions)
    return Labels(
        buckets.pages, len(boxes), tree=_tree(peaks, merges[:count], spacings, weights, parts)
    )


def _default_size(source: Source) -> int:
    """Small tables need small buckets to tell clusters apart. Large ones take a page's worth."""
    wanted = max(_LEAST_BUCKET, round(0.7 * source.rows ** (1 / 3)), source.rows // _USUAL_BUCKETS)
    return max(min(wanted, source.bucket_rows), source.rows // _MOST_BUCKETS)


def _densities(space: Space, lows: Floats, highs: Floats, weights: Floats) -> Floats:
    """Logarithms of weight over volume. A box with no width on an axis takes the least there is."""
    sides = (highs - lows)[:, int(space.grouped) :]
    least = np.where(sides > 0, sides, np.inf).min(axis=0, initial=np.inf)
    volumes = np.log(np.maximum(sides, np.where(least < np.inf, least, 1))).sum(axis=1)
    surface = space.dimensions / sides.shape[1]  # on a sphere, rows fill only a slice of a box
    return np.asarray(np.log(np.maximum(weights, 1e-300)) - volumes * surface)


@kernel
def _flood(
    pairs: Ints, densities: Floats, contrast: float, peaks: Ints, clusters: Ints, merged: Ints,
    tops: Ints, merges: Ints,
) -> int:  # fmt: skip
    """Buckets are numbered by falling density, so the root of a set is its peak.

    `pairs` are (bucket, denser neighbour), sorted. Fills in each bucket's peak and cluster, and
    the merges as (bucket, node, node), where node `len(peaks) + i` is merge i. Returns their count.
    """
    count = 0
    for i in range(len(pairs)):
        bucket, neighbour = pairs[i, 0], pairs[i, 1]
        if peaks[bucket] == bucket:
            peaks[bucket] = peaks[neighbour]
            unite(clusters, bucket, neighbour)
            unite(merged, bucket, neighbour)
        lesser = max(find(clusters, bucket), find(clusters, neighbour))
        if densities[lesser] - densities[bucket] < contrast:
            unite(clusters, bucket, neighbour)
        mine, theirs = find(merged, bucket), find(merged, neighbour)
        if mine != theirs:
            merges[count, 0], merges[count, 1], merges[count, 2] = bucket, tops[mine], tops[theirs]
            tops[unite(merged, mine, theirs)] = len(peaks) + count
            count += 1
    for bucket in range(len(clusters)):
        clusters[bucket] = clusters[clusters[bucket]]
    return count


def _tree(peaks: Ints, merges: Ints, spacings: Floats, weights: Floats, parts: Ints) -> Array:
    """The peaks by falling density, and then the merges in order."""
    leaves = np.unique(peaks)
    number = np.full(len(peaks) + len(merges), -1)
    number[np.append(leaves, len(peaks) + np.arange(len(merges)))] = np.arange(
        len(leaves) + len(merges)
    )
    tree = np.empty(len(leaves) + len(merges), TREE_NODE)
    tree["parent"], tree["height"] = -1, spacings[np.append(leaves, merges[:, 0])]
    sizes, owners = np.bincount(peaks, weights)[leaves].tolist(), parts[leaves].tolist()
    for node, (left, right) in enumerate(number[merges[:, 1:]].tolist(), len(leaves)):
        tree["parent"][[left, right]] = node
        sizes.append(sizes[left] + sizes[right])
        owners.append(owners[left] if owners[left] == owners[right] else SKIPPED)
    tree["size"], tree["part"] = sizes, owners
    return tree
