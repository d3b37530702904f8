"""Parameters that range over a model's shapes, drawn on the scales of x alone."""

from ..._jit.decorators import entry
from ..._jit.lanes import WIDTH, fma, greatest
from ..._jit.memory import store_rows
from ..._jit.views import ARENA_TOO_SMALL, Arena, Table, fill, new_vector, overdrawn, part
from ..._kernels.batch.problems import Problems, Work, locate
from .features import (
    AT_PEAK,
    AT_TROUGH,
    HIGHEST,
    LOWEST,
    PREDICTOR_FEATURES,
    SHARED_FEATURES,
    describe,
    draw,
)
from .points import Curve, load_points, new_points

_GOLDEN = 0.6180339887498949  # its multiples fill the unit interval evenly


@entry
def draw_parameters(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    curve: Curve,
    recipes: Table,
    out: Table,
) -> int:
    """Each problem's row of `out` gets all the draws. Its response must be constant.

    Where a recipe asks for the place of y's peak or trough, it gets one from across the range.
    """
    count = curve.linear.size
    points = new_points(arena, problems, curve, capacity)
    features = new_vector(arena, recipes.width // 2 - 1)
    point = new_vector(arena, count)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fill(features, 0.0)
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, points.tile.places)
        counts, _ = load_points(problems, batch, points)
        describe(points, greatest(counts), features)
        for number in range(out.width // count):
            share = number * _GOLDEN - int(number * _GOLDEN)
            for first in range(SHARED_FEATURES, features.size, PREDICTOR_FEATURES):
                own = part(features, first, first + PREDICTOR_FEATURES)
                own[AT_PEAK] = own[AT_TROUGH] = fma(share, own[HIGHEST] - own[LOWEST], own[LOWEST])
            draw(curve, recipes, number, features, point)
            store_rows(out, batch.fits, number * count, point)
    return 0
