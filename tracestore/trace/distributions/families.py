"""Defines the built-in codecs, for everything in torch.distributions and the extra families."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributions as td
from torch.distributions import transforms as tt

from tracestore.trace import limits
from tracestore.trace.distributions import extra_families
from tracestore.trace.distributions.multiple_independent import MultipleIndependent


class Unsqueezed(NamedTuple):
    """Wraps a codec's field so that its tensors are stored with leading dimensions of size 1.

    Tensors broadcast from the right and batches stack on the left, so the two agree only if all
    the tensors of a distribution have their full rank.
    """

    field: Any
    dimensions: int


class _TransformWithInput(NamedTuple):
    """Wraps a transform whose stored form depends on the shape and dtype of its input."""

    transform: Any
    shape: torch.Size
    dtype: torch.dtype


#: For most families, the stored fields are the attributes that the constructor takes.
PLAIN = {
    "Beta": "concentration1 concentration0",
    "Cauchy": "loc scale",
    "Chi2": "df",
    "Dirichlet": "concentration",
    "Exponential": "rate",
    "FisherSnedecor": "df1 df2",
    "Gamma": "concentration rate",
    "GeneralizedPareto": "loc scale concentration",
    "Gumbel": "loc scale",
    "HalfCauchy": "scale",
    "HalfNormal": "scale",
    "InverseGamma": "concentration rate",
    "Kumaraswamy": "concentration1 concentration0",
    "LKJCholesky": "dim concentration",
    "Laplace": "loc scale",
    "LogNormal": "loc scale",
    "LogisticNormal": "loc scale",
    "LowRankMultivariateNormal": "loc cov_factor cov_diag",
    "MultivariateNormal": "loc scale_tril",
    "Normal": "loc scale",
    "Pareto": "scale alpha",
    "Poisson": "rate",
    "StudentT": "df loc scale",
    "Uniform": "low high",
    "VonMises": "loc concentration",
    "Weibull": "scale concentration",
    "Wishart": "df scale_tril",
}

#: These families have no attributes but their parameters, so `_assemble` can build them.
_ELEMENTWISE = ("Cauchy", "Exponential", "Gamma", "Laplace", "Normal", "Poisson", "Uniform")

#: These families take `probs` or `logits`. Each has the attribute path to the inner distribution
#: that holds that tensor, and the names of its other fields.
_PROBS_OR_LOGITS = {
    "Bernoulli": ((), ()),
    "Binomial": ((), ("total_count",)),
    "Categorical": ((), ()),
    "ContinuousBernoulli": ((), ()),
    "Geometric": ((), ()),
    "Multinomial": (("_categorical",), ("total_count",)),
    "NegativeBinomial": ((), ("total_count",)),
    "OneHotCategorical": (("_categorical",), ()),
    "OneHotCategoricalStraightThrough": (("_categorical",), ()),
    "RelaxedBernoulli": (("base_dist",), ("temperature",)),
    "RelaxedOneHotCategorical": (("base_dist", "_categorical"), ("temperature",)),
    "LogitRelaxedBernoulli": ((), ("temperature",)),
    "ExpRelaxedCategorical": (("_categorical",), ("temperature",)),
}

_FIXED_TRANSFORMS = (
    "Abs CorrCholesky Exp LowerCholesky PositiveDefinite Sigmoid Softmax Softplus "
    "StickBreaking Tanh"
)


def _assemble(family: Any, **fields: torch.Tensor) -> Any:
    """Builds a distribution without its constructor, as torch's own `expand` does.

    The constructor takes several times as long, to broadcast parameters that are already broadcast.
    """
    shape, *others = {field.shape for field in fields.values()}
    if others or " ".join(fields) != PLAIN[family.__name__]:
        return family(**fields, validate_args=False)
    instance = family.__new__(family)
    vars(instance).update(fields)
    td.Distribution.__init__(instance, shape, validate_args=False)
    return instance


def _decode_lkj(dim: int, concentration: torch.Tensor) -> Any:
    if dim * dim > limits.TRACE_BYTES:  # torch allocates by it, and no stored value is that large.
        raise ValueError(f"its dim is {dim}")
    return td.LKJCholesky(dim, concentration, validate_args=False)


def _inner(distribution: Any, path: tuple[str, ...]) -> Any:
    """Returns the inner distribution at the end of an attribute path."""
    for step in path:
        distribution = getattr(distribution, step)
    return distribution


def _encode_probs(path: tuple[str, ...], others: tuple[str, ...], dist: Any) -> dict[str, Any]:
    """Returns the fields of a family that takes `probs` or `logits`."""
    # Store whichever of probs and logits was given, since the other is derived with rounding.
    known = vars(_inner(dist, path))
    if "_param" in known:
        given = "probs" if known["_param"] is known.get("probs") else "logits"
    else:
        given = next(name for name in known if name in ("probs", "logits"))
    fields = {given: known[given]}
    for name in others:
        fields[name] = getattr(dist, name)
    if "temperature" in fields:
        like = known[given]
        temperature = torch.as_tensor(fields["temperature"], dtype=like.dtype, device=like.device)
        fields["temperature"] = _at_rank(temperature, known[given].ndim)
    if isinstance(dist, td.ContinuousBernoulli):
        fields["lims"] = {"low": dist._lims[0], "high": dist._lims[1]}
    return fields


def _decode_probs(family: Any, path: tuple[str, ...], **fields: Any) -> Any:
    """Builds a family that takes `probs` or `logits`, keeping every bit of that tensor."""
    if "lims" in fields:
        fields["lims"] = (fields["lims"]["low"], fields["lims"]["high"])
    given = "probs" if "probs" in fields else "logits"
    if family is td.Categorical:  # This family is common, so its slow constructor is skipped.
        distribution, parameter = family.__new__(family), fields[given]
        distribution._num_events = parameter.shape[-1]
        td.Distribution.__init__(distribution, parameter.shape[:-1], validate_args=False)
    else:
        distribution = family(**fields, validate_args=False)
    holder = _inner(distribution, path)
    # The constructor normalizes again, which changes the last bits.
    if isinstance(holder, td.Categorical):
        setattr(holder, given, fields[given])
        holder._param = fields[given]
    return distribution


class _ExpRelaxedCategorical(td.relaxed_categorical.ExpRelaxedCategorical):
    """Scores a batch of temperatures, where torch's own class takes only a single one."""

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        count = self.event_shape[0]
        score = (self.logits - value * self.temperature).log_softmax(-1).sum(-1)
        temperature = self.temperature[..., 0]
        scale = torch.full_like(temperature, count).lgamma() + (count - 1) * temperature.log()
        return score + scale


def _decode_relaxed(family: type, path: tuple[str, ...], **fields: Any) -> Any:
    temperature = fields["temperature"]
    first = temperature.reshape(-1)[0]
    if temperature.is_meta or bool((temperature == first).all()):
        return _decode_probs(family, path, **{**fields, "temperature": first})
    distribution = _decode_probs(family, path, **fields)
    _inner(distribution, path[:-1]).__class__ = _ExpRelaxedCategorical
    return distribution


def _encode_independent(dist: Any) -> dict[str, Any]:
    return {"base": dist.base_dist, "dimensions": dist.reinterpreted_batch_ndims}


def _encode_mixture(dist: Any) -> dict[str, Any]:
    weights = dist.mixture_distribution
    if weights.batch_shape != dist.batch_shape:
        weights = weights.expand(dist.batch_shape)
    return {"mixture_distribution": weights, "component_distribution": dist.component_distribution}


def _encode_transformed(dist: Any) -> dict[str, Any]:
    base = dist.base_dist
    shape = base.batch_shape + base.event_shape
    return {"base": base, "transforms": _chain(dist.transforms, shape, _dtype_of(base))}


def _dtype_of(dist: Any) -> torch.dtype:
    """Returns the dtype of a distribution's first floating-point parameter."""
    for field in vars(dist).values():
        if isinstance(field, td.Distribution):
            return _dtype_of(field)
        if isinstance(field, torch.Tensor) and field.is_floating_point():
            return field.dtype
    return torch.get_default_dtype()


def _chain(transforms: Any, shape: torch.Size, dtype: torch.dtype) -> list[Any]:
    """Wraps each transform of a sequence with the shape of its own input."""
    placed = []
    for transform in transforms:
        placed.append(_with_input(transform, shape, dtype))
        shape = torch.Size(transform.forward_shape(shape))
    return placed


def _with_input(transform: Any, shape: torch.Size, dtype: torch.dtype) -> Any:
    """Wraps a transform with its input's shape and dtype, if its stored form depends on them."""
    holder = _WRAPPERS.get(type(transform))
    return transform if holder is None else holder(transform, shape, dtype)


def _at_rank(tensor: torch.Tensor, rank: int) -> Unsqueezed:
    """Marks a tensor to be stored with at least `rank` dimensions."""
    return Unsqueezed(tensor, max(rank - tensor.ndim, 0))


def _encode_affine(at: _TransformWithInput) -> dict[str, Any]:
    fields: dict[str, Any] = {"event_dim": at.transform.event_dim, "numbers": []}
    for name in ("loc", "scale"):
        field = getattr(at.transform, name)
        if not isinstance(field, torch.Tensor):
            # In the Jacobian, torch counts a Python number once for each element of the event.
            event = at.shape[len(at.shape) - at.transform.event_dim :]
            field = torch.full(event, field, dtype=torch.float64, device="cpu")
            fields["numbers"].append(name)
        fields[name] = _at_rank(field, len(at.shape))
    return {**fields, "double": at.dtype is torch.float64}


def _decode_affine(event_dim: int, numbers: list[str], double: bool, **fields: Any) -> Any:
    for name in numbers:  # torch computes with a Python number at double precision.
        field = fields[name]
        if field.numel() == field.shape[field.ndim - event_dim :].numel() > 0 and not field.is_meta:
            fields[name] = field.reshape(-1)[0].item()
        elif not double:
            fields[name] = field.float()
    return tt.AffineTransform(**fields, event_dim=event_dim)


def _encode_cumulative(at: _TransformWithInput) -> dict[str, Any]:
    inner = at.transform.distribution
    return {"distribution": Unsqueezed(inner, max(len(at.shape) - len(inner.batch_shape), 0))}


def _encode_joined(at: _TransformWithInput) -> dict[str, Any]:
    """Returns the fields of a `CatTransform` or a `StackTransform`."""
    dim = at.transform.dim % len(at.shape)
    # Batching shifts a dimension that is counted from the left. The empty marker tensor gains the
    # same leading dimensions, and so tells the decoder by how much.
    fields: dict[str, Any] = {
        "dim": at.transform.dim,
        "marker": torch.empty(0, dtype=torch.uint8, device="cpu"),
    }
    if isinstance(at.transform, tt.CatTransform):
        fields["lengths"] = list(at.transform.lengths)
        middles = [[length] for length in at.transform.lengths]
    else:
        middles = [[] for _ in at.transform.transforms]
    fields["tseq"] = [
        _with_input(part, torch.Size([*at.shape[:dim], *middle, *at.shape[dim + 1 :]]), at.dtype)
        for part, middle in zip(at.transform.transforms, middles)
    ]
    return fields


def _decode_joined(family: type, dim: int, marker: torch.Tensor, **fields: Any) -> Any:
    return family(dim=dim if dim < 0 else dim + marker.ndim - 1, **fields)


def _encode_inverse(at: _TransformWithInput) -> dict[str, Any]:
    shape = torch.Size(at.transform.forward_shape(at.shape))
    return {"transform": _with_input(at.transform.inv, shape, at.dtype)}


#: The stored name, encoder and decoder of each transform whose fields depend on its input.
_INPUT_DEPENDENT: dict[
    type, tuple[str, Callable[[_TransformWithInput], dict[str, Any]], Callable[..., Any]]
] = {
    tt.AffineTransform: ("AffineTransform", _encode_affine, _decode_affine),
    tt.CatTransform: ("CatTransform", _encode_joined, partial(_decode_joined, tt.CatTransform)),
    tt.StackTransform: (
        "StackTransform",
        _encode_joined,
        partial(_decode_joined, tt.StackTransform),
    ),
    tt._InverseTransform: ("InverseTransform", _encode_inverse, lambda transform: transform.inv),
    tt.CumulativeDistributionTransform: (
        "CumulativeDistributionTransform",
        _encode_cumulative,
        tt.CumulativeDistributionTransform,
    ),
    tt.ComposeTransform: (
        "ComposeTransform",
        lambda at: {"parts": _chain(at.transform.parts, at.shape, at.dtype)},
        tt.ComposeTransform,
    ),
    tt.IndependentTransform: (
        "IndependentTransform",
        lambda at: {
            "base": _with_input(at.transform.base_transform, at.shape, at.dtype),
            "dimensions": at.transform.reinterpreted_batch_ndims,
        },
        lambda base, dimensions: tt.IndependentTransform(base, dimensions),
    ),
    tt.PowerTransform: (
        "PowerTransform",
        lambda at: {"exponent": _at_rank(at.transform.exponent, len(at.shape))},
        tt.PowerTransform,
    ),
}
# Codecs are found by class, so each such transform is wrapped in a class of its own.
_WRAPPERS = {
    family: type(name, (_TransformWithInput,), {})
    for family, (name, _, _) in _INPUT_DEPENDENT.items()
}


def _entries() -> Iterator[tuple[type, str, Any, Callable[..., Any]]]:
    """Yields the class, the stored name, the encoder and the decoder of each built-in codec.

    Decoders don't validate their arguments, because that was done when they were recorded.
    """
    for name, fields in PLAIN.items():
        family = getattr(td, name)
        if name in _ELEMENTWISE:
            yield family, name, fields, partial(_assemble, family)
        elif family is td.LKJCholesky:
            yield family, name, fields, _decode_lkj
        else:
            yield family, name, fields, partial(family, validate_args=False)
    for family, fields in extra_families.FIELDS.items():
        yield family, family.__name__, fields, partial(family, validate_args=False)
    yield MultipleIndependent, "sbi.MultipleIndependent", "components", MultipleIndependent
    modules = (td, td.relaxed_bernoulli, td.relaxed_categorical)
    for name, (path, others) in _PROBS_OR_LOGITS.items():
        family = next(getattr(module, name) for module in modules if hasattr(module, name))
        decode = _decode_relaxed if "temperature" in others and "_categorical" in path else None
        encode = partial(_encode_probs, path, others)
        yield family, name, encode, partial(decode or _decode_probs, family, path)
    yield (
        td.Independent,
        "Independent",
        _encode_independent,
        lambda base, dimensions: td.Independent(base, dimensions, validate_args=False),
    )
    yield (
        td.MixtureSameFamily,
        "MixtureSameFamily",
        _encode_mixture,
        partial(td.MixtureSameFamily, validate_args=False),
    )
    yield (
        td.TransformedDistribution,
        "TransformedDistribution",
        _encode_transformed,
        lambda base, transforms: td.TransformedDistribution(base, transforms, validate_args=False),
    )
    for stem in _FIXED_TRANSFORMS.split():
        family = getattr(tt, f"{stem}Transform")
        yield family, family.__name__, "", family
    yield tt.ReshapeTransform, "ReshapeTransform", "in_shape out_shape", tt.ReshapeTransform
    for family, (name, encode_transform, decode_transform) in _INPUT_DEPENDENT.items():
        yield _WRAPPERS[family], name, encode_transform, decode_transform


BUILT_IN = list(_entries())
