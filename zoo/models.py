"""The peers' real models, built over given field sizes.

Each builder returns a model and a function from `[B, F]` ids to that model's arguments. With `mixed`,
a model also gets every other kind of field that its library has, derived from the same ids.
"""

from types import SimpleNamespace

import torch
from torch import nn

from zoo.libraries import require

BAG = 3


def bag(ids, size):
    """`[B, BAG]` ids below `size`, with zeros here and there, and some bags all zeros."""
    return (ids[:, :BAG] * ids[:, :1]) % size


def number(ids, dtype):
    return (ids[:, 1] - 1).to(dtype) / 4


def maps(hidden):
    """The sizes of a CIN's layers."""
    return [hidden[-1] // 2] * 2


def torchfm(name, sizes, dim, hidden, mixed):
    deep = dict(mlp_dims=hidden, dropout=0.0)
    twice = dict(mlp_dims=hidden, dropouts=(0.0, 0.0))
    attention = dict(atten_embed_dim=dim, num_heads=2, num_layers=1)
    module, cls, options = {
        "FM": ("fm", "FactorizationMachineModel", {}),
        "FFM": ("ffm", "FieldAwareFactorizationMachineModel", {}),
        "DeepFM": ("dfm", "DeepFactorizationMachineModel", deep),
        "NFM": ("nfm", "NeuralFactorizationMachineModel", twice),
        "FNFM": ("fnfm", "FieldAwareNeuralFactorizationMachineModel", twice),
        "PNN": ("pnn", "ProductNeuralNetworkModel", deep),
        "DCN": ("dcn", "DeepCrossNetworkModel", dict(deep, num_layers=1)),
        "OPNN": ("pnn", "ProductNeuralNetworkModel", dict(deep, method="outer")),
        "xDeepFM": (
            "xdfm",
            "ExtremeDeepFactorizationMachineModel",
            dict(deep, cross_layer_sizes=maps(hidden)),
        ),
        "AFM": ("afm", "AttentionalFactorizationMachineModel", dict(attn_size=dim, dropouts=(0.0, 0.0))),
        "LR": ("lr", "LogisticRegressionModel", {}),
        "WD": ("wd", "WideAndDeepModel", deep),
        "FNN": ("fnn", "FactorizationSupportedNeuralNetworkModel", deep),
        "NCF": ("ncf", "NeuralCollaborativeFiltering", dict(deep, user_field_idx=[0], item_field_idx=[1])),
        "AFN": ("afn", "AdaptiveFactorizationNetwork", dict(twice, LNN_dim=hidden[-1])),
        "AutoInt": ("afi", "AutomaticFeatureInteractionModel", dict(twice, **attention)),
    }[name]
    options = options if name == "LR" else dict(options, embed_dim=dim)
    return getattr(require(f"torchfm.model.{module}"), cls)(sizes, **options), lambda ids, dtype: (ids,)


def deepctr(name, sizes, dim, hidden, mixed, **options):
    inputs = require("deepctr_torch.inputs")
    columns = [inputs.SparseFeat(f"c{f}", size, dim) for f, size in enumerate(sizes)]
    if mixed:

        def sequence(name, combiner, length=None):
            shared = inputs.SparseFeat(name, sizes[0], dim, embedding_name="c0")
            return inputs.VarLenSparseFeat(shared, BAG, combiner, length)

        columns[1:1] = [] if name == "CCPM" else [inputs.DenseFeat("price")]
        columns += [sequence("a", "mean"), sequence("b", "sum"), sequence("c", "mean", "length")]
    if name == "OPNN":
        name, options["use_outter"] = "PNN", True
    if name == "xDeepFM":
        options.setdefault("cin_layer_size", maps(hidden))
    if name != "AFM":
        options["afn_dnn_hidden_units" if name == "AFN" else "dnn_hidden_units"] = hidden
    else:
        columns = [column for column in columns if column.name != "price"]
    model = getattr(require("deepctr_torch.models"), name)(
        *[columns] * (1 if name == "PNN" else 2), **options
    )

    def arguments(ids, dtype):
        if not mixed:
            return (ids.to(dtype),)
        named = {f"c{f}": column for f, column in enumerate(ids.unbind(1))}
        named |= dict.fromkeys("abc", bag(ids, sizes[0]))
        named |= dict(price=number(ids, dtype), length=ids[:, 2] % (BAG + 2))  # 0 to beyond maxlen
        return (torch.column_stack([named[key].to(dtype) for key in model.feature_index]),)

    return model, arguments


class FuxiModel(nn.Module):
    """FuxiCTR's wheel has the layers, but none of the models that use them."""

    def __init__(self, name, features, dim, hidden):
        super().__init__()
        layers, fields = require("fuxictr.pytorch.layers"), features.num_fields
        self.embedding = layers.FeatureEmbedding(features, dim)
        self.fm = layers.FactorizationMachine(features) if name in ("FM", "DeepFM") else None
        self.cin = layers.CompressedInteractionNet(fields, maps(hidden)) if name == "xDeepFM" else None
        if name == "CCPM":
            self.inner = nn.Sequential(nn.Unflatten(1, (1, fields)))
            for before, after, height, k in [(1, 4, 3, max(3, fields // 2)), (4, 2, 2, 3)]:
                self.inner.append(nn.ZeroPad2d((0, 0, height - 1, height - 1)))
                self.inner.extend(
                    [nn.Conv2d(before, after, (height, 1)), layers.KMaxPooling(k, 2), nn.Tanh()]
                )
            width = 2 * 3 * dim
        elif name == "NFM":
            self.inner, width = layers.InnerProductInteraction(fields, "bi_interaction"), dim
        elif name == "PNN":
            self.inner = layers.InnerProductInteraction(fields, "inner_product")
            width = self.inner.interaction_units
        elif name == "FiBiNET":
            senet = layers.SqueezeExcitation(fields)
            self.inner = nn.Sequential(senet, layers.BilinearInteractionV2(fields, dim))
            width = self.inner[1].interact_dim * dim
        elif name == "DCN":
            self.inner, width = nn.Sequential(nn.Flatten(), layers.CrossNet(fields * dim, 1)), fields * dim
        else:
            self.inner, width = nn.Identity(), fields * dim
        self.mlp = None if name == "FM" else layers.MLP_Block(width, list(hidden), output_dim=1)

    def forward(self, inputs):
        embedded = self.embedding(inputs)
        logits = 0 if self.fm is None else self.fm(inputs, embedded)
        logits = logits if self.cin is None else logits + self.cin(embedded)
        return (logits if self.mlp is None else logits + self.mlp(self.inner(embedded).flatten(1))).sigmoid()


def fuxi_features(sizes, mixed):
    features = require("fuxictr.features").FeatureMap("clicks", "")
    for f, size in enumerate(sizes):
        features.features[f"c{f}"] = dict(
            type="categorical", source=f"s{f % 2}", vocab_size=size, padding_idx=0
        )
    if mixed:
        sequence = dict(features.features["c0"], type="sequence", share_embedding="c0")
        features.features["a"] = dict(sequence, feature_encoder="layers.MaskedAveragePooling()")
        features.features["b"] = dict(sequence, feature_encoder="layers.MaskedSumPooling()")
        features.features["price"] = dict(type="numeric", source="s0")
    features.num_fields = features.get_num_fields()
    return features


def named_inputs(ids, dtype, sizes, mixed):
    named = {f"c{f}": column for f, column in enumerate(ids.unbind(1))}
    if mixed:  # in another order than the model's, and in several dtypes
        named = (
            dict(price=number(ids, dtype), b=bag(ids, sizes[0]).int(), a=bag(ids, sizes[0]).double()) | named
        )
    return (named,)


def fuxictr(name, sizes, dim, hidden, mixed, **options):
    features = fuxi_features(sizes, mixed)
    if name == "CCPM":  # its numeric fields are float32 whatever the model is
        features.features.pop("price", None)
        features.num_fields = features.get_num_fields()

    def arguments(ids, dtype):
        (named,) = named_inputs(ids, dtype, sizes, mixed)
        return ({key: value for key, value in named.items() if key in features.features},)

    if name in ("FmFM", "HOFM", "FFM", "AFM"):
        zoo = require("zoo.fuxictr_zoo")
        return zoo.Predictions(getattr(zoo, name)(features, dim, **options)), arguments
    return FuxiModel(name, features, dim, hidden), arguments


def rechub(name, sizes, dim, hidden, mixed):
    kinds, models = require("torch_rechub.basic.features"), require("torch_rechub.models.ranking")

    def fields(width, repeat=1):
        return [kinds.SparseFeature(f"c{f}", size * repeat, width) for f, size in enumerate(sizes)]

    features, numbers, mlp = fields(dim), [], dict(dims=list(hidden))
    if mixed:
        numbers = [kinds.DenseFeature("price")]
        features += [
            kinds.SequenceFeature("a", sizes[0], dim, "mean", shared_with="c0", padding_idx=0),
            kinds.SequenceFeature("b", sizes[0], dim, "sum"),
        ]
    if name == "DeepFFM":
        model = models.DeepFFM(fields(1), fields(dim, len(sizes)), dim, mlp)
    elif name == "FiBiNET":
        model = models.FiBiNet(fields(dim), mlp)
    elif name == "AFM":
        model = models.AFM(features, dim)
    else:
        model = models.DeepFM(numbers + features, features, mlp)
    return model, lambda ids, dtype: named_inputs(ids, dtype, sizes, mixed)


def torchrec(name, sizes, dim, hidden, mixed, pooling="SUM"):
    library = require("torchrec")
    keys = [f"c{f}" for f in range(len(sizes))]
    tables = [
        library.EmbeddingBagConfig(
            size, dim, f"t{key}", feature_names=[key], pooling=library.PoolingType[pooling]
        )
        for key, size in zip(keys, sizes, strict=True)
    ]
    if mixed:  # a table that serves two fields, weights, inputs in another order, and bags of 0 to 2 ids
        tables[0].feature_names.append("again")
        keys = ["again", *keys]
    collection = library.EmbeddingBagCollection(tables, is_weighted=mixed and pooling == "SUM")

    def arguments(ids, dtype):
        flat = (torch.column_stack([bag(ids, sizes[0])[:, 1], ids]) if mixed else ids).t().flatten()
        lengths = (flat + 1) % 3 if mixed else torch.ones_like(flat)
        flat = flat.repeat_interleave(lengths)
        if mixed:  # so that a bag's ids differ
            flat[::2] //= 2
        weights = (flat + 1).to(dtype) / 4 if mixed else None
        features = library.KeyedJaggedTensor(keys, flat, weights, lengths=lengths)
        return ids[:, :2].to(dtype).log1p(), features

    cross = (1, dim) if name == "DLRM_DCN" else ()
    return getattr(require("torchrec.models.dlrm"), name)(
        collection, 2, [dim], [*hidden, 1], *cross
    ), arguments


class Settings(dict):
    """As RecBole's `Config`, whose unset entries are None."""

    def __missing__(self, key):
        return None

    def __getattr__(self, key):
        return self[key]


def recbole(name, sizes, dim, hidden, mixed, **options):
    kinds, outer = require("recbole.utils").FeatureType, name == "OPNN"
    rows = {f"c{f}": size for f, size in enumerate(sizes)}
    types = dict.fromkeys(rows, kinds.TOKEN)
    if mixed and name != "FFM":
        rows |= dict(a=sizes[0], price=sizes[2])
        types |= dict(a=kinds.TOKEN_SEQ, price=kinds.FLOAT)
    dataset = SimpleNamespace(fields=lambda source: list(rows), field2type=types, num=rows.get)
    settings = Settings(
        LABEL_FIELD="label",
        device="cpu",
        numerical_features=["price"],
        embedding_size=dim,
        mlp_hidden_size=list(hidden),
        attention_size=dim,
        reg_weight=1e-4,
        use_inner=True,
        use_outer=outer,
        cin_layer_size=maps(hidden),
        cross_layer_num=1,
        structure="stacked",
        n_layers=1,
        num_heads=2,
        order_list=[dim],
        dropout_probs=[0.0] * 3,
    )
    settings |= dict.fromkeys(
        ["dropout_prob", "hidden_dropout_prob", "attn_dropout_prob", "drop_ex", "drop_im"], 0.0
    )
    settings |= options

    def arguments(ids, dtype):
        (named,) = named_inputs(ids, dtype, sizes, False)
        if mixed:  # a float field is a value and its bucket
            named |= dict(a=bag(ids, sizes[0]), price=torch.stack([number(ids, dtype), ids[:, 2]], 1))
        return (named,)

    cls = getattr(require("recbole.model.context_aware_recommender"), "PNN" if outer else name)
    return cls(settings, dataset), arguments


# Each library's single-task models that need no more than categorical fields.
MODELS = {
    "torchfm": "LR FM FFM AFM WD FNN NCF DeepFM NFM FNFM PNN OPNN DCN xDeepFM AFN AutoInt",
    "deepctr": "WDL DeepFM NFM AFM PNN OPNN CCPM ONN DCN DCNMix xDeepFM FiBiNET IFM DIFM AFN AutoInt",
    "fuxictr": "FM FFM FmFM HOFM AFM DeepFM NFM PNN CCPM DCN xDeepFM FiBiNET",
    "recbole": "LR FM FFM FwFM AFM WideDeep FNN DeepFM NFM PNN OPNN DCN DCNV2 xDeepFM AutoInt FiGNN EulerNet",
    "rechub": "DeepFM DeepFFM AFM FiBiNET",
    "torchrec": "DLRM DLRM_DCN",
}
LABELS = [f"{library}-{name}" for library, names in MODELS.items() for name in names.split()]
BUILDERS = {builder.__name__: builder for builder in (torchfm, deepctr, fuxictr, recbole, rechub, torchrec)}


def build(label, sizes, dim, hidden, mixed=False, **options):
    """`label` is such as "torchfm-FM"."""
    library, name = label.split("-")
    return BUILDERS[library](name, list(sizes), dim, hidden, mixed, **options)
