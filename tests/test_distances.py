"""Every distance against SciPy or scikit-learn, in every method that needs only a distance."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, squareform
from sklearn import cluster, metrics
from sklearn.feature_extraction.text import TfidfVectorizer

import shoal
from shoal.engine.rulers import scanned as scanned_forest
from shoal.engine.rulers import searched
from shoal.storage.objects.tokens import terms_of
from tests import oracle

KINDS = ["correlation", "hamming", "gower", "jaccard", "documents", "own"]


def gower(frame):
    sums, counts = np.zeros((2, len(frame), len(frame)))
    for _, column in frame.items():
        known, values = np.outer(column.notna(), column.notna()), column.to_numpy()
        if column.dtype == float:
            gaps = np.abs(values[:, None] - values) / (column.max() - column.min())
        else:
            codes = pd.factorize(column)[0]
            gaps = codes[:, None] != codes
        sums, counts = sums + np.where(known, gaps, 0), counts + known
    return np.where(counts, sums / np.maximum(counts, 1), 1)


def sets_and_words(rng, rows):
    """Indicators of members, around a few patterns."""
    patterns = rng.random((6, 60)) < 0.15
    found = patterns[rng.integers(6, size=rows)] ^ (rng.random((rows, 60)) < 0.04)
    found[:, 0] |= ~found.any(axis=1)
    return found


def case(kind, rows=300):
    """X, the options that measure it, its distances, and an eps that gives some noise."""
    rng = np.random.default_rng(len(kind))
    if kind in ("correlation", "own"):
        X = oracle.clumps(rng, rows, 5)
        if kind == "own":
            return X, {"metric": lambda a, b: abs(a - b).max()}, cdist(X, X, "chebyshev"), 0.6
        return X, {"metric": kind}, np.maximum(cdist(X, X, kind), 0), 0.01
    if kind == "hamming":
        X = rng.integers(4, size=(5, 12))[rng.integers(5, size=rows)]
        X = np.where(rng.random(X.shape) < 0.2, rng.integers(9, size=X.shape), X)
        return X, {"metric": kind}, cdist(X, X, kind), 1 / 6
    if kind == "gower":
        frame = pd.DataFrame(oracle.clumps(rng, rows, 3), columns=list("xyz"))
        frame["c"] = np.array(["a", "b", "c", None])[rng.integers(4, size=rows)]
        frame.loc[rng.random(rows) < 0.05, "y"] = np.nan
        return frame, {"metric": kind}, gower(frame), 0.02
    found = sets_and_words(rng, rows)
    if kind == "jaccard":
        X = [set(np.flatnonzero(row).tolist()) for row in found]
        return X, {"metric": kind}, cdist(found, found, kind), 0.25
    X = [" ".join(f"W{w} " * rng.integers(1, 3) for w in np.flatnonzero(row)) for row in found]
    vectors = TfidfVectorizer(sublinear_tf=True).fit_transform(X)
    return X, {"idf": True}, metrics.pairwise.cosine_distances(vectors), 0.25


def as_table(db, kind, X):
    """Its options, with groups in `g` and weights in `w`."""
    if kind in ("jaccard", "documents"):
        frame = pd.DataFrame({"v": X if kind == "documents" else [json.dumps([*s]) for s in X]})
        options = {"text": "v", "idf": True} if kind == "documents" else {"set": "v"}
    else:
        frame = pd.DataFrame(X).add_prefix("v")
        options = {"columns": list(frame), "metric": case(kind, 20)[1]["metric"]}
    types = [f"{c} {'float8' if v.dtype.kind in 'fi' else 'text'}" for c, v in frame.items()]
    values = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    rows = [(i, i % 2, 1 + i % 3, *row) for i, row in enumerate(values)]
    db.table("t", f"id integer PRIMARY KEY, g integer, w integer, {', '.join(types)}", rows)
    return options


@pytest.mark.parametrize("kind", KINDS)
def test_dbscan_on_arrays(kind):
    X, options, apart, eps = case(kind)
    for reach in (eps, 2 * eps, 0, 1):
        fitted = shoal.DBSCAN(eps=reach, min_samples=4, **options).fit(X)
        core = oracle.check_density(fitted.labels_, apart, apart <= reach + 1e-12, 4)
        assert fitted.core_sample_indices_.tolist() == np.flatnonzero(core).tolist()
    fitted = shoal.DBSCAN(eps=eps, min_samples=4, **options).fit(X)
    assert 1 < fitted.n_clusters_ < (fitted.labels_ < 0).sum() * 9
    copy = fitted if kind == "own" else pickle.loads(pickle.dumps(fitted))
    assert copy.predict(X).tolist() == fitted.labels_.tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thinned
def test_dbscan_on_tables_in_pages(db, kind, small_pages):
    X, _, apart, eps = case(kind)
    options, ids = as_table(db, kind, X), np.arange(len(apart))
    options |= {"eps": eps, "min_samples": 5, "group_by": "g", "weight": "w", "name": "r"}
    result = shoal.connect(db.url).cluster("t", "dbscan", **options)
    near, labels = (apart <= eps + 1e-12) & np.equal.outer(ids % 2, ids % 2), db.labels()
    oracle.check_density(labels, apart, near, 5, 1 + ids % 3)
    small_pages(20)
    assert (result.refresh(memory="16MB").exact, db.labels()) == (True, labels)
    result.predict("t", into="p")
    assert db.labels("p") == labels
    sizes = db.column("SELECT size FROM r_clusters ORDER BY cluster")
    assert sizes == np.bincount(np.array(labels) + 1)[1:].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_the_hierarchies(kind):
    X, options, apart, _ = case(kind, 150)
    np.fill_diagonal(apart, 0)
    ours = shoal.OPTICS(min_samples=4, max_eps=np.inf, **options).fit(X)
    theirs = cluster.OPTICS(min_samples=4, metric="precomputed").fit(apart)
    assert np.allclose(ours.core_distances_, theirs.core_distances_)
    reach = np.maximum(apart, np.maximum.outer(*[theirs.core_distances_] * 2))
    np.fill_diagonal(reach, 0)
    heights = shoal.HDBSCAN(min_samples=4, **options).fit(X).linkage_matrix_[:, 2]
    assert np.allclose(heights, hierarchy.single(squareform(reach, checks=False))[:, 2])
    for linkage in ("single", "average", "complete"):
        fitted = shoal.AgglomerativeClustering(n_clusters=4, linkage=linkage, **options).fit(X)
        matrix = fitted.linkage_matrix_
        if linkage == "single" or kind in ("correlation", "own", "documents"):  # no ties
            expected = hierarchy.linkage(squareform(apart, checks=False), linkage)
            assert np.allclose(matrix[:, 2], expected[:, 2])
        halves = hierarchy.fcluster(matrix, matrix[-1, 2] - 1e-9, "distance")
        if linkage != "single" and halves.max() == 2:
            across = apart[halves == 1][:, halves == 2]
            assert matrix[-1, 2] == pytest.approx(across.mean() if "v" in linkage else across.max())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", [shoal.PAM, shoal.CLARANS])
def test_medoids(kind, method):
    X, options, apart, _ = case(kind, 120)
    fitted = method(n_clusters=4, **options).fit(X)
    medoids = fitted.medoid_indices_
    own = apart[np.arange(len(apart)), medoids[fitted.labels_]]
    assert np.allclose(own, apart[:, medoids].min(axis=1))
    assert fitted.inertia_ == pytest.approx(own.sum())
    assert fitted.predict(X).tolist() == fitted.labels_.tolist()
    for gone in range(4) if method is shoal.PAM else ():
        rest = apart[:, np.delete(medoids, gone)].min(axis=1, keepdims=True)
        assert np.minimum(apart, rest).sum(axis=0).min() > fitted.inertia_ - 1e-9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thinned("sqlite-gower", "sqlite-documents", "postgres-jaccard", "postgres-own")
def test_stored_models_predict_cut_and_refresh(db, kind, small_pages):
    X, _, _, eps = case(kind, 120)
    options, connection = as_table(db, kind, X), shoal.connect(db.url)
    for algorithm, own, cut in (
        ("pam", {"k": 3}, None),
        ("linkage", {"k": 5, "linkage": "average"}, {"k": 3}),
        ("linkage", {"k": 5, "linkage": "single"}, {"k": 3}),
        ("optics", {"max_eps": 3 * eps, "eps": 2 * eps}, {"eps": eps}),
        ("hdbscan", {"min_cluster_size": 5}, None),
        ("dbscan", {"sample": 60}, None),
    ):
        options |= {"name": "r", "group_by": "g", "weight": "w"}
        result = connection.cluster("t", algorithm, **options, **own)
        columns, labels = db.columns("r_clusters"), db.labels()
        assert (result.refresh().skipped, db.labels()) == (0, labels)
        result.predict("t", into="p")
        assert np.mean(np.equal(db.labels("p"), labels)) > (0.99 if algorithm == "pam" else 0.8)
        if cut is not None:
            result.cut(**cut).predict("t", into="p")
            connection.cluster("t", algorithm, **options | own | cut | {"name": "fresh"})
            assert oracle.same_partition(db.labels(), db.labels("fresh"))
            assert db.columns("r_clusters") == columns
        result.drop()


def test_a_set_is_the_same_however_it_is_stored(db):
    spellings = [
        '["a b", 3.0, "é"]', '{"a b",3,é}', "a b, 3 ,é,,é", '["é", "3", null, "a b"]',
        '{é,"a b",NULL,3}', "[]", "", None, "{}", "null", "a b,3.0,é",
    ]  # fmt: skip
    db.table("t", "id integer PRIMARY KEY, s text", enumerate(spellings))
    assert (db.cluster(set="s", eps=0).skipped, db.labels()) == (5, [0] * 5 + [None] * 5 + [-1])
    db.table("u", "id integer PRIMARY KEY, s text", enumerate(["[a] b", "b  [a]", "a b"]))
    db.cluster("u", set="s", eps=0, delimiter=" ", name="q")
    assert db.labels("q") == [0, 0, -1]
    for value, problem in (("[a", "not a JSON array"), ("[[1]]", "nested"), ('{"a": 1}', "flat")):
        db.sql(f"UPDATE t SET s = '{value}' WHERE id = 1")
        with pytest.raises(shoal.InputError, match=f"at id = 1: .*{problem}"):
            db.cluster(set="s", eps=0)


def test_arrays_and_json_in_postgres(pg):
    pg.table("t", "id integer PRIMARY KEY, a integer[], b text[], c jsonb")
    pg.sql("""INSERT INTO t VALUES (0, '{1,2}', '{"x,y",z}', '[1,2]'), (2, '{}', NULL, 'null'),
        (1, '{2,1,NULL}', '{z,"x,y"}', '["2",1.0]'), (3, '{1}', '{x,y,z}', '[1]')""")
    for column in "abc":
        pg.cluster(set=column, eps=0.4)
        assert pg.labels() == [0, 0, None, -1]
        shoal.connect(pg.url).clustering("r").drop()
        with pytest.raises(shoal.InputError, match="--delimiter is for text"):
            pg.cluster(set=column, delimiter=",")


def test_terms():
    assert terms_of("Don't STOP_me, 2x!") == ["don", "t", "stop", "me", "2x"]
    assert terms_of("Straße CAFE\u0301 ﬁn हिन्दी") == ["strasse", "café", "fin", "हिन्दी"]
    assert terms_of("東京都 に tower") == ["tower", "東京", "京都", "に"]


@pytest.mark.parametrize("damping", ["log", "none", "binary"])
def test_real_texts_agree_with_scikit_learn(data, damping):
    texts = pd.read_csv(data / "text/banking77.csv.gz")["text"]
    vectoriser = TfidfVectorizer(
        analyzer=terms_of, sublinear_tf=damping == "log", binary=damping == "binary"
    )
    vectors = vectoriser.fit_transform(texts)
    apart = metrics.pairwise.cosine_distances(vectors)
    labels = shoal.DBSCAN(eps=0.4, damping=damping, idf=True).fit_predict(texts)
    oracle.check_density(labels, apart, apart <= 0.4, 5)
    oracle.check_density(
        shoal.DBSCAN(eps=0.4, metric="cosine").fit_predict(vectors), apart, apart <= 0.4, 5
    )


def test_kmeans_on_text(db):
    X, _, _, _ = case("documents", 400)
    options = as_table(db, "documents", X) | {"k": 6, "name": "r", "tol": 0}
    result = shoal.connect(db.url).cluster("t", "kmeans", **options)
    vectors, labels = (
        TfidfVectorizer(sublinear_tf=True).fit_transform(X).toarray(),
        np.array(db.labels()),
    )
    apart = cdist(vectors, [vectors[labels == k].sum(axis=0) for k in range(6)], "cosine")
    assert labels.tolist() == apart.argmin(axis=1).tolist() == result.predict(X).tolist()
    assert db.labels(column="distance") == pytest.approx(apart.min(axis=1))
    theirs = cluster.KMeans(6, n_init=10, random_state=0).fit_predict(vectors)
    assert metrics.adjusted_rand_score(labels, theirs) > 0.95
    db.sql("INSERT INTO t SELECT id + 400, g, w, 'W1 new' FROM t WHERE id < 3")
    assert result.refresh(memory="16MB").clusters == 6


def test_indicator_matrices_are_sets():
    found = sets_and_words(np.random.default_rng(0), 100)
    fitted = shoal.DBSCAN(eps=0.3, metric="jaccard")
    for X in (found, sparse.csc_matrix(found * 3), found.astype(int).tolist()):
        apart = cdist(found, found, "jaccard")
        oracle.check_density(fitted.fit_predict(X), apart, apart <= 0.3, 5)


def test_wide_vectors_agree_with_brute_force():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 384))[rng.integers(30, size=2000)]
    X += rng.standard_normal(X.shape) * rng.uniform(0.2, 0.7, (2000, 1))
    for metric, eps in (("cosine", 0.12), ("euclidean", 10)):
        apart = metrics.pairwise_distances(X, metric=metric)
        labels = shoal.DBSCAN(eps=eps, metric=metric).fit_predict(X)
        assert 0 < oracle.check_density(labels, apart, apart <= eps, 5).mean() < 1


def test_gower_on_penguins_as_imported(db, data):
    frame = pd.read_csv(data / "mixed/penguins_raw.csv")
    frame = frame[["island", "sex", "culmen_length_mm", "body_mass_g"]]
    rows = frame.astype(object).where(frame.notna(), "").astype(str).to_numpy().tolist()
    db.table(
        "t",
        "id integer PRIMARY KEY, a text, b text, c text, d text",
        [(i, *r) for i, r in enumerate(rows)],
    )
    result = db.cluster(columns="a,b,c,d", metric="gower", eps=0.0101, min_samples=5)
    oracle.check_density(db.labels(), gower(frame), gower(frame) <= 0.0101, 5)
    assert (result.skipped, result.categorical) == (0, ["a", "b"])
    means = "SELECT avg(CAST(nullif(c, '') AS float8)) FROM t JOIN r USING (id) WHERE cluster = 0"
    assert db.column("SELECT c_centre FROM r_clusters WHERE cluster = 0") == pytest.approx(
        db.column(means)
    )
    skipping = db.cluster(columns="a,b,c,d", metric="gower", eps=0.01, missing="skip")
    assert skipping.skipped == frame.isna().any(axis=1).sum()


def test_correlation_in_sql(db):
    db.points(case("correlation", 100)[0])
    options = {"columns": "x,y,z,x3,x4", "metric": "correlation", "k": 3, "name": "r"}
    result = shoal.connect(db.url).cluster("t", "pam", **options)
    assert db.labels("t", result.expression()) == db.labels()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run em DB t --text s", "em cannot take text; dbscan, gdbscan, optics, hdbscan, kmeans"),
        ("run kmeans DB t --set s", "kmeans cannot take sets; dbscan"),
        ("run birch DB t --columns x --metric gower", "cannot take the gower metric"),
        ("run optics DB t --geometry s", "cannot take geometry; dbscan and gdbscan can"),
        ("run linkage DB t --set s --linkage ward", "ward"),
        ("run dbscan DB t --columns x --metric jaccard", "name one column in --set"),
        ("run dbscan DB t --text s --scale standard", "do not apply"),
        ("run dbscan DB t --text s --set s", "name the features"),
        ("run dbscan DB t --columns x --idf", "--idf goes with --text"),
        ("run dbscan DB t --columns x --metric python:os.system@1", "is not stored"),
        ("index create DB t --columns x --metric gower", "an index is on points"),
    ],
)
def test_refusals(lite, command, line, message):
    lite.table("t", "id integer PRIMARY KEY, x real, s text", [(0, 1, "a")])
    outcome = command(line, lite)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_suggest_on_text(lite, command):
    as_table(lite, "documents", case("documents")[0])
    facts = command("suggest DB t --text v --idf --json", lite).json
    run = command(facts["command"].removeprefix("shoal ") + " --json").json
    assert run["clusters"] == 6


@pytest.mark.parametrize("kind", ["hamming", "gower", "jaccard", "documents"])
@pytest.mark.parametrize("page", [None, 40])
@pytest.mark.thinned
def test_hierarchies_are_the_same_through_an_index(lite, kind, page, small_pages, monkeypatch):
    """With groups, weights, duplicates, and rows that share nothing with any other."""
    X, _, _, eps = case(kind)
    if kind in ("jaccard", "documents"):
        X = [*X, *X[:40], *({100 + i} if kind == "jaccard" else f"x{i // 2}" for i in range(9))]
    options, db = as_table(lite, kind, X), shoal.connect(lite.url)
    options |= {"group_by": "g", "weight": "w", "name": "r"}
    if page:
        small_pages(page)

    def results(patience):
        monkeypatch.setattr(searched, "PATIENCE", patience)
        for method, own in (
            ("hdbscan", {"min_samples": 6}),
            ("optics", {"min_samples": 70, "max_eps": np.inf}),
            ("optics", {"min_samples": 5, "max_eps": eps}),
            ("linkage", {"linkage": "single", "n_clusters": 7}),
        ):
            result = db.cluster("t", method, **options, **own)
            result.predict("t", into="p")
            yield [lite.sql(f"SELECT * FROM {t} ORDER BY 1") for t in ("r", "r_tree", "p")]
            result.drop()

    scanned = list(results(0))
    monkeypatch.setattr(scanned_forest, "_block_pairs", None)  # so that no scan can stand in
    assert list(results(np.inf)) == scanned
