"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastfm
from fastfm.train import CTRClassifier, FMRegressor

_BATCHES = "a weight of 2 and a repeated row fall differently into shuffled batches and held-out rows"
CANNOT_APPLY = {
    "check_sample_weight_equivalence_on_dense_data": _BATCHES,
    "check_sample_weight_equivalence_on_sparse_data": _BATCHES,
}
SMALL = dict(dim=2, epochs=8, bins=8, learning_rate=0.1, device="cpu")


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [CTRClassifier(**SMALL), FMRegressor(**SMALL)], expected_failed_checks=lambda _: CANNOT_APPLY
)
def test_check(estimator, check):
    if check.func.__name__ == "check_regressors_train":  # this one asks for quality, so it gets the defaults
        estimator = FMRegressor(device="cpu")
    with fastfm.backend("torch"):  # the checks are about the interface, and their many shapes need no kernel
        check(estimator)
