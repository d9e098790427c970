"""From a raw DataFrame to a saved model. Needs the `train` extra."""

try:
    from fastfm.train.classifier import CTRClassifier
    from fastfm.train.hashing import hash_features
    from fastfm.train.regressor import FMRegressor
except ModuleNotFoundError as error:
    error.add_note("fastfm.train needs the `train` extra: pandas, scikit-learn, tqdm and safetensors")
    raise

__all__ = ["CTRClassifier", "FMRegressor", "hash_features"]
