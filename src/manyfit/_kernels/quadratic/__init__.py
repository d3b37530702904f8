"""Least squares under penalties and constraints, from the cross-products alone.

system      a fit's standardised triangle, and results from a point in its units
recovery    whether least squares has kept enough digits of that triangle
triangles   the triangle from the rows, where it has not
validation  the choice of a penalty, from the products of each fold
problem     the quadratic programme, which `active_set` solves on a sweep `tableau`
careful     the same for one lane, on the QR of `factor`
rows        that solver and the criteria, for a fit that keeps its rows and has no triangle
precise     the sweep in 31 digits
criteria    AIC and BIC
"""
