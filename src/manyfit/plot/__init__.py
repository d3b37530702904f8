"""Pictures of fits. Each function draws on the matplotlib axes it is given, and returns them."""

from ._breaks import breaks
from ._forecast import forecast
from ._intervals import forest, over_time
from ._many_fits import manhattan, qq, volcano
from ._one_fit import fit, path, residuals, spectrum
from ._specifications import specifications

__all__ = [
    "breaks",
    "fit",
    "forecast",
    "forest",
    "manhattan",
    "over_time",
    "path",
    "qq",
    "residuals",
    "specifications",
    "spectrum",
    "volcano",
]
