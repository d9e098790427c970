"""From a raw DataFrame to a saved click model. Needs the `train` extra."""

try:
    from fastfm.train.classifier import CTRClassifier
    from fastfm.train.hashing import hash_features
except ModuleNotFoundError as error:
    error.add_note("fastfm.train needs the `train` extra: pandas, scikit-learn, tqdm and safetensors")
    raise

__all__ = ["CTRClassifier", "hash_features"]
