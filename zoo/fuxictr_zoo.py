"""Stand-ins for four models of FuxiCTR's zoo, which its wheel lacks.

They have the zoo's attribute names and form the same intermediate tensors, so they cost what it does.
"""

from itertools import combinations

import torch
from torch import nn

from zoo.libraries import require

layers = require("fuxictr.pytorch.layers")


class Predictions(nn.Module):
    """A FuxiCTR model that returns a tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(inputs)["y_pred"]


class Base(require("fuxictr.pytorch.models").BaseModel):
    def __init__(self, features, **options):
        super().__init__(features, verbose=0, model_root="", metrics=[], **options)
        self.lr_layer = layers.LogisticRegression(features)

    def _apply(self, convert, *arguments):
        """FuxiCTR fixes its device when built; these follow `to`."""
        super()._apply(convert, *arguments)
        self.device = self.lr_layer.bias.device
        return self


class FmFM(Base):
    def __init__(self, features, dim, kind="matrixed", **options):
        super().__init__(features, **options)
        self.embedding_layer, self.field_interaction_type = layers.FeatureEmbedding(features, dim), kind
        self.register_buffer("triu_index", torch.triu_indices(features.num_fields, features.num_fields, 1))
        row = (dim, dim) if kind == "matrixed" else (dim,)
        self.interaction_weight = nn.Parameter(torch.randn(self.triu_index.shape[1], *row) / dim)

    def forward(self, inputs):
        named = self.get_inputs(inputs)
        x, weight = self.embedding_layer(named), self.interaction_weight
        first, second = (x.index_select(1, side) for side in self.triu_index)
        mapped = (
            (first[:, :, None] @ weight).squeeze(2)
            if self.field_interaction_type == "matrixed"
            else first * weight
        )
        return {
            "y_pred": self.output_activation(self.lr_layer(named) + (mapped * second).sum((1, 2))[:, None])
        }


class AFM(Base):
    def __init__(self, features, dim, use_attention=True, dropouts=(0.0, 0.0), **options):
        super().__init__(features, **options)
        self.embedding_layer, self.use_attention = layers.FeatureEmbedding(features, dim), use_attention
        self.product_layer = layers.InnerProductInteraction(features.num_fields, "elementwise_product")
        score, self.weight_p = (nn.Linear(dim, 1, bias=False) for _ in range(2))
        self.attention = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), score, nn.Softmax(1))
        self.dropout1, self.dropout2 = map(nn.Dropout, dropouts)

    def forward(self, inputs):
        named = self.get_inputs(inputs)
        pairs = self.product_layer(self.embedding_layer(named))
        if self.use_attention:
            logits = self.weight_p(self.dropout2((pairs * self.dropout1(self.attention(pairs))).sum(1)))
        else:
            logits = pairs.sum((1, 2))[:, None]
        return {"y_pred": self.output_activation(logits + self.lr_layer(named))}


class HOFM(Base):
    def __init__(self, features, dim, order=3, **options):
        super().__init__(features, **options)
        self.embedding_layers = nn.ModuleList(layers.FeatureEmbedding(features, dim) for _ in range(1, order))
        self.inner_product_layer = layers.InnerProductInteraction(features.num_fields)
        self.field_conjunction_dict = {
            (size, k): column
            for size in range(3, order + 1)
            for k, column in enumerate(torch.tensor(list(combinations(range(features.num_fields), size))).t())
        }

    def forward(self, inputs):
        named = self.get_inputs(inputs)
        terms = [
            self.high_order_interaction(embed(named), n) for n, embed in enumerate(self.embedding_layers, 2)
        ]
        return {"y_pred": self.output_activation(sum(terms, self.lr_layer(named)))}

    def high_order_interaction(self, feature_emb, order_i):
        if order_i == 2:
            return self.inner_product_layer(feature_emb)
        products = None  # [B, sets, D]
        for k in range(order_i):
            factor = feature_emb.index_select(1, self.field_conjunction_dict[order_i, k].to(self.device))
            products = factor if products is None else products * factor
        return products.sum((1, 2))[:, None]


class FFM(Base):
    def __init__(self, features, dim, **options):
        super().__init__(features, **options)
        self.num_fields = features.num_fields
        self.embedding_layers = nn.ModuleList(
            layers.FeatureEmbedding(features, dim) for _ in range(1, self.num_fields)
        )

    def forward(self, inputs):
        named = self.get_inputs(inputs)
        logits = self.ffm_interaction([embed(named) for embed in self.embedding_layers])
        return {"y_pred": self.output_activation(logits + self.lr_layer(named))}

    def ffm_interaction(self, field_wise_emb_list):
        shown = field_wise_emb_list
        pairs = [(i, j) for j in range(self.num_fields) for i in range(j)]
        return sum((shown[i][:, j] * shown[j - 1][:, i]).sum(1, keepdim=True) for i, j in pairs)
