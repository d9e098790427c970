"""Modules over the fused ops."""

from fastfm.nn.conv import CCPMStack, Conv2dSame, ConvTopK, KMaxPooling
from fastfm.nn.embedding import FactorizationMachine, FieldEmbedding

__all__ = ["CCPMStack", "Conv2dSame", "ConvTopK", "FactorizationMachine", "FieldEmbedding", "KMaxPooling"]
