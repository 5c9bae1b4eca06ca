"""The torch functions that compute what a numpy or math function does. Tests check each against the original."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Twin:
    name: str  # under `torch`
    arrays: int = 1  # how many leading arguments have to be tensors
    options: tuple[str, ...] = ()  # the keywords for further positional arguments, where torch's order differs
    defaults: dict[str, str] = field(default_factory=dict)  # where torch's default differs
    with_axis: str = ""  # the function to use instead when an axis is given
    takes_list: bool = False  # its first argument is a list of arrays


_SAME = """
    abs exp expm1 log log2 log10 log1p sqrt square sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh
    arctanh reciprocal negative deg2rad rad2deg sinc nan_to_num trace diag tril triu squeeze reshape ravel moveaxis
    swapaxes tile
"""
_PAIRS = "add subtract multiply divide maximum minimum matmul outer inner arctan2 hypot logaddexp kron"
_MATH = "exp expm1 log2 log10 log1p sqrt sin cos tan sinh cosh tanh asin acos atan erf erfc lgamma log"

TWINS: dict[str, Twin] = {
    **{f"numpy.{name}": Twin(name) for name in _SAME.split()},
    **{f"numpy.{name}": Twin(name, arrays=2) for name in _PAIRS.split()},
    **{f"numpy.{name}": Twin(name) for name in ("sum", "mean", "prod", "nansum", "nanmean")},
    **{f"numpy.{name}": Twin(name, takes_list=True) for name in ("stack", "hstack", "vstack", "column_stack")},
    **{f"numpy.linalg.{name}": Twin(f"linalg.{name}") for name in ("norm", "inv", "det", "pinv", "cholesky")},
    **{
        f"numpy.fft.{name}": Twin(f"fft.{name}")
        for name in ("fft", "ifft", "rfft", "irfft", "fft2", "ifft2", "fftshift")
    },
    **{f"math.{name}": Twin(name) for name in _MATH.split()},
    "numpy.absolute": Twin("abs"),
    "numpy.fabs": Twin("abs"),
    "numpy.power": Twin("pow"),
    "numpy.clip": Twin("clamp"),
    "numpy.radians": Twin("deg2rad"),
    "numpy.degrees": Twin("rad2deg"),
    "numpy.dot": Twin("matmul", arrays=2),
    "numpy.average": Twin("mean"),
    "numpy.max": Twin("max", with_axis="amax"),
    "numpy.min": Twin("min", with_axis="amin"),
    "numpy.amax": Twin("max", with_axis="amax"),
    "numpy.amin": Twin("min", with_axis="amin"),
    "numpy.std": Twin("std", options=("dim",), defaults={"correction": "0"}),
    "numpy.var": Twin("var", options=("dim",), defaults={"correction": "0"}),
    "numpy.median": Twin("quantile", options=("dim",), defaults={"q": "0.5"}),
    "numpy.diff": Twin("diff"),
    "numpy.cumsum": Twin("cumsum", defaults={"dim": "0"}),
    "numpy.roll": Twin("roll", options=("shifts", "dims")),
    "numpy.expand_dims": Twin("unsqueeze"),
    "numpy.concatenate": Twin("cat", takes_list=True),
    "numpy.copy": Twin("clone"),
    "numpy.where": Twin("where", arrays=3),
    "numpy.linalg.solve": Twin("linalg.solve", arrays=2),
    "math.fabs": Twin("abs"),
    "math.pow": Twin("pow"),
    "math.atan2": Twin("atan2", arrays=2),
    "math.hypot": Twin("hypot", arrays=2),
    "math.radians": Twin("deg2rad"),
    "math.degrees": Twin("rad2deg"),
    "math.fsum": Twin("sum"),
    "statistics.mean": Twin("mean"),
    "statistics.fmean": Twin("mean"),
}

# Methods of an array, by the function that they stand for.
ARRAY_METHODS = frozenset({"sum", "mean", "prod", "max", "min", "std", "var", "clip", "cumsum", "dot", "copy"})
SAME_METHODS = frozenset({"reshape", "flatten", "ravel", "squeeze", "trace", "swapaxes"})
KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "ddof": "correction", "a_min": "min", "a_max": "max"}
SAME_KEYWORDS = frozenset({"ord", "n", "min", "max", "nan"})
ROLL_KEYWORDS = {"shift": "shifts", "axis": "dims"}
