"""How many lags a series can bear. The kernels and the tables of quantiles keep to the same limits.

A series' *free rows* are its length, less the terms of its trend and any regressors.
"""

LEAST_FREE_ROWS = 4  # with no lags. Below, some statistics are all but constant
ROWS_FOR_A_LAG = 3  # so that the spare rows outnumber the lags; past that, no test has power
ROWS_FOR_A_CHOSEN_LAG = 4  # by default, or AIC would often pick a fit that is nearly perfect


def most_lags(free: int) -> int:
    return (free - LEAST_FREE_ROWS) // ROWS_FOR_A_LAG


def most_chosen_lags(free: int) -> int:
    return min(free // ROWS_FOR_A_CHOSEN_LAG, most_lags(free))
