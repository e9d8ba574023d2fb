"""scikit-learn's own checks of an estimator."""

import warnings

import pytest
from sklearn.utils.estimator_checks import check_estimator

import shoal

ESTIMATORS = {name for name in shoal.__all__ if hasattr(getattr(shoal, name), "fit")}
EXCEPTIONS = {  # docs/coming-from.md gives the reasons
    "check_all_zero_sample_weights_error": ESTIMATORS,
    "check_sample_weight_equivalence_on_dense_data": ESTIMATORS
    - {"DBSCAN", "GDBSCAN", "CURE", "GaussianMixture"},
    "check_estimators_empty_data_messages": {
        "DBSCAN",
        "GDBSCAN",
        "HDBSCAN",
        "OPTICS",
        "GridClustering",
    },
    "check_complex_data": {"KModes"},
    "check_dtype_object": {"KModes", "GridClustering"},
    "check_fit2d_1sample": {"GridClustering"},
}


@pytest.mark.parametrize("name", sorted(ESTIMATORS))
def test_the_checks_pass(name):
    estimator = getattr(shoal, name)()
    with warnings.catch_warnings(action="ignore"):
        results = check_estimator(estimator, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert failed.keys() == {check for check, names in EXCEPTIONS.items() if name in names}, failed
    assert len(results) > 40
