"""The declarations of the methods that fit a model of k clusters, and label every row by it."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

from shoal.engine.declaration import (
    DOCUMENTS,
    FLAT,
    Algorithm,
    Measured,
    categorical_option,
    check_unit,
    damping_option,
    flat_metric_option,
    idf_option,
    numeric_option,
)
from shoal.engine.errors import InputError
from shoal.engine.options import (
    MOST_CLUSTERS,
    at_least,
    choice,
    cluster_counts,
    distance,
    nested_numbers,
    option,
    switch,
    whole,
)
lazy from shoal.engine import bisecting, online
lazy from shoal.engine.algorithms import ALGORITHMS
lazy from shoal.engine.labels import Labels
lazy from shoal.engine.method import Method
lazy from shoal.engine.partition import partition
lazy from shoal.engine.rulers.topics import Topics
lazy from shoal.engine.task import Task

_COUNT_HELP = "How many clusters: a number, a range to choose from such as 2..20, or auto."
_MOST_AUTOMATIC = 20
_VARIANTS = ("lloyd", "macqueen", "minibatch", "bisecting")
_STARTS = ("k-means++", "random", "refine")


def _count_option() -> Any:
    return option(None, cluster_counts, "K", _COUNT_HELP + " By default, auto.", "k")


def _start(value: Any) -> str | list[Any]:
    try:
        if isinstance(value, str) and "[" not in value:
            return str(choice(*_STARTS, **{"kmeans++": _STARTS[0], "kmeans": _STARTS[0]})(value))
        return nested_numbers(value)
    except ValueError:
        raise ValueError(f"one of {', '.join(_STARTS)}, or centres such as [[0,0],[5,5]]") from None


def _start_option(*aliases: str) -> Any:
    return option(
        None, _start, "HOW",
        "Start from k-means++ (the default), random, refine, or centres such as [[0,0],[5,5]].",
        *aliases,
    )  # fmt: skip


def _restarts_option() -> Any:
    def restarts(value: Any) -> int | None:
        return None if value == "auto" else whole(1, 1000)(value)

    return option(None, restarts, "N", "Starts to try; by default more when they are cheap.")


def _iterations_option(default: int = 300) -> Any:
    return option(default, whole(1, 10**6), "N", "The most iterations.")


def _shift_option() -> Any:
    return option(
        1e-4, at_least(0), "X",
        "Stop when the squares of the centres' moves add up to this share of the mean variance.",
    )  # fmt: skip


class Partitioner(Algorithm):
    """`partition` runs one of these, through the `Method` that it names."""

    has_medoids: ClassVar[bool] = False
    fitted_by: ClassVar[str]  # a module of the engine, and a class in it
    cost_kind: ClassVar[str] = "TD squared"
    least_automatic: ClassVar[int] = 2
    usual_k: ClassVar[int | str] = "auto"
    n_clusters: int | str | None

    @property
    def adds(self) -> tuple[str, ...]:
        return ("distance",)

    @property
    def takes_changes(self) -> bool:
        return not (self.has_tree or self.is_ruled or "representatives" in self.figures)

    @property
    def finds_own_k(self) -> bool:
        """Whether k is only where it starts."""
        return False

    @property
    def figures(self) -> tuple[str, ...]:
        """Its columns of `<name>_clusters`."""
        return ("weight", "component") * ("probability" in self.adds) + ("cost", "silhouette")

    @property
    def centres(self) -> list[Any] | None:
        """Those that the user gave to start from."""
        start = getattr(self, "init", None)
        return start if isinstance(start, list) else None

    @property
    def counts(self) -> range:
        """The values of k to choose from."""
        asked = self.n_clusters or len(self.centres or ()) or self.usual_k
        if asked == "auto":
            return range(self.least_automatic, _MOST_AUTOMATIC + 1)
        low, _, high = str(asked).partition("..")
        return range(int(low), int(high or low) + 1)

    def usual_sample(self, axes: int, rows: int) -> int | None:
        """The size of the sample that it takes of so many rows without being told to."""
        return None

    def method(self) -> type[Method[Any]]:
        module, name = self.fitted_by.split(".")
        found: type[Method[Any]] = getattr(import_module(f"shoal.engine.{module}"), name)
        return found

    def check(self) -> None:
        if self.centres and list(self.counts) != [len(self.centres)]:
            raise InputError(f"init has {len(self.centres)} centres, but k is {self.n_clusters}")

    def cluster(self, task: Task) -> Labels:
        return partition(task, self)


@dataclass(kw_only=True, eq=False)
class KMeans(Partitioner):
    """Each row joins the nearest of k means."""

    name = "kmeans"
    fitted_by = "kmeans.Means"
    metrics = (*FLAT, DOCUMENTS)
    cuts = ("n_clusters",)

    n_clusters: int | str | None = _count_option()
    variant: str = option(
        "lloyd", choice(*_VARIANTS, **{"mini-batch": "minibatch"}),
        "NAME", "lloyd, macqueen (online updates), minibatch, or bisecting (a hierarchy).",
    )  # fmt: skip
    init: Any = _start_option()
    n_init: int | None = _restarts_option()
    max_iter: int = _iterations_option()
    tol: float = _shift_option()
    batch_size: int = option(1024, whole(1, 10**6), "N", "The rows of each step of minibatch.")
    damping: str | None = damping_option()
    idf: bool = idf_option()
    metric: str | None = flat_metric_option()

    @property
    def has_tree(self) -> bool:
        return self.variant == "bisecting"

    @property
    def suits_crew(self) -> bool:
        return self.suits_index

    @property
    def suits_index(self) -> bool:
        return self.variant != "macqueen" and not self.is_ruled

    def method(self) -> type[Method[Any]]:
        if self.is_ruled:
            return Topics
        variants: dict[str, type[Method[Any]]] = {
            "macqueen": online.MacQueen,
            "minibatch": online.MiniBatch,
            "bisecting": bisecting.Bisecting,
        }
        return variants.get(self.variant) or super().method()

    def check(self) -> None:
        super().check()
        if self.is_ruled and (self.variant != "lloyd" or self.centres or self.init == "refine"):
            raise InputError(
                "on text, k-means takes no --variant, and starts from k-means++ or random"
            )
        if self.centres and self.has_tree:
            raise InputError("bisecting starts from one cluster, so it takes no centres")


@dataclass(kw_only=True, eq=False)
class ISODATA(Partitioner):
    """k-means that drops tiny clusters, splits wide ones and merges close ones."""

    name = "isodata"
    fitted_by = "isodata.Isodata"
    for_several = "a smaller --max-std"
    usual_k = 8

    n_clusters: int | str | None = option(
        None, cluster_counts, "K", "How many clusters to start from; 8 by default.", "k"
    )
    max_clusters: int | None = option(
        None, whole(1, MOST_CLUSTERS), "N", "Split no further than this; by default, 4 times k."
    )
    min_cluster_size: float | None = option(
        None, at_least(0), "N", "Drop smaller clusters; by default, 5% of the rows over k."
    )
    max_std: float | str | None = option(
        None, distance, "DISTANCE",
        "Split a cluster that deviates more on some axis; by default, one with two humps.",
    )  # fmt: skip
    min_distance: float | str | None = option(
        None, distance, "DISTANCE",
        "Merge clusters whose centres are closer; by default, those that make one hump.",
    )  # fmt: skip
    init: Any = _start_option()
    n_init: int | None = _restarts_option()
    max_iter: int = _iterations_option()
    tol: float = _shift_option()
    metric: str | None = flat_metric_option()

    @property
    def finds_own_k(self) -> bool:
        return True

    def check(self) -> None:
        super().check()
        for name in ("max_std", "min_distance"):
            check_unit(name, getattr(self, name), self.metric)


@dataclass(kw_only=True, eq=False)
class _Medoids(Measured, Partitioner):
    has_medoids = True
    fitted_by = "medoids.MedoidSearch"
    cost_kind = "TD"

    n_clusters: int | str | None = _count_option()
    exact: bool = option(False, switch, "", "Search all the rows, however many, and not a sample.")

    def usual_sample(self, axes: int, rows: int) -> int | None:
        return None if self.exact else max(min(20_000, 2**20 // axes), 4 * self.counts[-1])


@dataclass(kw_only=True, eq=False)
class PAM(_Medoids):
    """Each row joins the nearest of k rows, which no single swap improves."""

    name = "pam"

    n_init: int | None = _restarts_option()


@dataclass(kw_only=True, eq=False)
class CLARANS(_Medoids):
    """Each row joins the nearest of k rows, found by trying swaps at random."""

    name = "clarans"

    num_local: int = option(2, whole(1, 1000), "N", "How many searches to take the best of.")
    max_neighbor: int | None = option(
        None, whole(1, 10**15), "N",
        "A search ends after trying this many rows in vain; by default 1.25% of k(n - k).",
    )  # fmt: skip


@dataclass(kw_only=True, eq=False)
class GaussianMixture(Partitioner):
    """Each row joins the likeliest of k Gaussians, fitted by expectation-maximisation."""

    name = "em"
    fitted_by = "em.Em"
    cost_kind = "log-likelihood"
    least_automatic = 1

    n_components: int | str | None = option(
        None, cluster_counts, "K", _COUNT_HELP + " By default, auto.", "n_clusters", "k"
    )
    covariance_type: str = option(
        "full", choice("full", "diag", "spherical", diagonal="diag"), "NAME",
        "full, diag or spherical.", "covariance",
    )  # fmt: skip
    reg_covar: float = option(1e-6, at_least(0), "X", "Added to every variance.")
    means_init: Any = _start_option("init")
    weights_init: Any = option(None, nested_numbers, "JSON", "The given means' weights.")
    precisions_init: Any = option(None, nested_numbers, "JSON", "And their inverse covariances.")
    n_init: int | None = _restarts_option()
    max_iter: int = _iterations_option(100)
    tol: float = option(
        1e-3, at_least(0), "X", "Stop when the mean log-likelihood changes by less."
    )
    probabilities: bool = option(False, switch, "", "Give each row's probability of every cluster.")
    metric: str | None = flat_metric_option()

    @property
    def n_clusters(self) -> int | str | None:
        return self.n_components

    @n_clusters.setter
    def n_clusters(self, value: int | str | None) -> None:
        self.n_components = value

    @property
    def init(self) -> Any:
        return self.means_init

    @property
    def adds(self) -> tuple[str, ...]:
        return ("probability", "probabilities")[: 1 + self.probabilities]

    @property
    def suits_crew(self) -> bool:
        return True

    @property
    def suits_index(self) -> bool:
        return not self.probabilities

    def check(self) -> None:
        super().check()
        if (self.weights_init or self.precisions_init) and not self.centres:
            raise InputError("weights_init and precisions_init go with means_init")


@dataclass(kw_only=True, eq=False)
class KModes(Partitioner):
    """k-means for categories; with numbers among them, k-prototypes."""

    name = "kmodes"
    fitted_by = "kmeans.Means"
    cost_kind = "TD"
    metrics = ("euclidean",)
    metric = None

    n_clusters: int | str | None = _count_option()
    categorical: tuple[Any, ...] = categorical_option()
    numeric: tuple[Any, ...] = numeric_option()
    gamma: float | None = option(
        None, at_least(0), "X",
        "The squared distance that a mismatch adds; by default half the numbers' mean variance.",
    )  # fmt: skip
    init: str = option("k-means++", choice(*_STARTS), "HOW", "k-means++, random or refine.")
    n_init: int | None = _restarts_option()
    max_iter: int = _iterations_option(100)

    @property
    def suits_crew(self) -> bool:
        return True

    @property
    def suits_index(self) -> bool:
        return False

    @property
    def takes_categories(self) -> bool:
        return True

    def check(self) -> None:
        if self.gamma == 0:
            raise InputError("gamma must be above 0; to ignore the categories, use kmeans")


@dataclass(kw_only=True, eq=False)
class Birch(Partitioner):
    """One scan summarises the rows in a tree, and another method clusters its leaves."""

    name = "birch"
    fitted_by = "birch.BirchMethod"
    cuts = ("n_clusters",)

    n_clusters: int | str | None = _count_option()
    threshold: float | str | None = option(
        None, distance, "DISTANCE",
        "The largest radius of a leaf entry; by default it rises to keep the tree small.",
    )  # fmt: skip
    threshold_on: str = option(
        "radius", choice("radius", "diameter"), "WHAT", "radius or diameter."
    )
    max_entries: int | None = option(
        None, whole(2, 10**12), "N",
        "Past this many leaf entries the threshold rises; by default 2,048, or 20 times k.",
    )  # fmt: skip
    branching_factor: int = option(32, whole(2, 1024), "N", "The most children of a node.")
    leaf_capacity: int = option(32, whole(2, 1024), "N", "The most entries in a leaf.")
    then: str = option(
        "kmeans", choice("kmeans", "isodata", "pam", "clarans", "em", "linkage"), "NAME",
        "What clusters the leaf entries: kmeans, isodata, pam, clarans, em or linkage.",
    )  # fmt: skip
    metric: str | None = flat_metric_option()

    @property
    def inner(self) -> Partitioner:
        """The method of phase 3."""
        declared: Any = ALGORITHMS[self.then]
        count = "n_components" if declared is GaussianMixture else "n_clusters"
        made: Partitioner = declared(**{count: self.n_clusters}, metric=self.metric)
        return made

    @property
    def cost_kind(self) -> str:  # type: ignore[override]
        return self.inner.cost_kind

    @property
    def counts(self) -> range:
        return self.inner.counts

    @property
    def adds(self) -> tuple[str, ...]:
        return self.inner.adds

    @property
    def has_tree(self) -> bool:
        return self.inner.has_tree

    @property
    def finds_own_k(self) -> bool:
        return self.inner.finds_own_k

    @property
    def suits_crew(self) -> bool:
        return True

    @property
    def suits_index(self) -> bool:
        return False

    def check(self) -> None:
        check_unit("threshold", self.threshold, self.metric)


DECLARED: tuple[type[Partitioner], ...] = (
    KMeans, ISODATA, PAM, CLARANS, GaussianMixture, KModes, Birch,
)  # fmt: skip
