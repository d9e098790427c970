"""Click models over the fused ops: `Model(field_sizes, dim, ...)` maps `[B, F]` ids to `[B]` logits.

Keywords that a model does not name go to `fastfm.nn.FieldEmbedding`: `num_embeddings` and `num_fields` in
place of `field_sizes`, `padding_idx`, `bag_sizes`, `sparse`, `device`, `dtype` and the rest.
"""

from fastfm.models.deep import CCPM, NFM, PNN, DeepFM, xDeepFM
from fastfm.models.shallow import AFM, FFM, FM, HOFM, FmFM, FwFM

__all__ = ["AFM", "CCPM", "FFM", "FM", "HOFM", "NFM", "PNN", "DeepFM", "FmFM", "FwFM", "xDeepFM"]
