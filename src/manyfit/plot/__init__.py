"""Pictures of fits. Each function draws on the matplotlib axes it is given, and returns them."""

from ._many_fits import forest, manhattan, qq, volcano
from ._one_fit import fit, path, residuals, spectrum

__all__ = ["fit", "forest", "manhattan", "path", "qq", "residuals", "spectrum", "volcano"]
