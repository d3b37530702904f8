"""A scan of a Dask array: a part for each block of its columns."""

import zlib
from typing import Any

import dask
import numpy as np

from ..._inputs.containers.frames import library_of
from ..._pipelines.dask.blocks import Blocks
from ..._pipelines.dask.lazy import DaskFit
from ..._pipelines.parts import Part, as_task
from .block import Share, scan_block


class _Shared:
    """The arguments of every part. Dask does not look inside it."""

    def __init__(self, share: Share, keywords: dict[str, Any]) -> None:
        self._share = share
        self._keywords = keywords

    @as_task()
    def part(self, G: np.ndarray, first: int, is_trial: bool = False) -> Part:
        share = self._share._replace(first=first, is_trial=is_trial)
        fit = scan_block(G, **self._keywords, share=share, progress=False)
        return Part(fit, {"predictor": first + np.arange(G.shape[1])})


def _labels(G: Any) -> dict[str, Any]:
    """Those of a DataArray, as fields of a `Share`."""
    rows, columns = map(G.get_index, G.dims)
    return {"rows": rows.to_frame(), "names": np.array(list(map(str, columns)), object)}


def scan_lazily(G: Any, keywords: dict[str, Any]) -> DaskFit:
    labels = {}
    if library_of(G) == "xarray":
        labels = _labels(G) if G.ndim == 2 else {}
        G = G.data
    if not hasattr(G, "chunks") or G.ndim != 2 or np.isnan(G.shape).any():
        raise TypeError(
            "A lazy G must be a Dask array of (rows, predictors), with known chunk sizes."
        )
    G = G.rechunk((-1, "auto")) if len(G.chunks[0]) > 1 else G
    mark = [zlib.crc32(G.name.encode()), int(G.shape[1])]
    computed = {name: dask.compute(value, traverse=False)[0] for name, value in keywords.items()}
    shared = _Shared(Share(mark, **labels), computed)
    node = dask.delayed(shared, traverse=False)
    firsts = np.cumsum([0, *G.chunks[1]]).tolist()
    parts = [
        dask.delayed(_Shared.part)(node, block, first)
        for block, first in zip(G.to_delayed()[0], firsts, strict=False)
    ]
    trial = shared.part(np.zeros((G.shape[0], 1), G.dtype), 0, is_trial=True).fit
    grid = np.fromiter(parts, object)
    return DaskFit(Blocks(grid, ["predictor"], {"predictor": G.chunks[1]}, None, {}), trial)
