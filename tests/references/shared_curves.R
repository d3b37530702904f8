# Writes shared_curves.json, for tests/estimators/test_shared_curves.py. It needs drc and jsonlite.
library(drc)
set.seed(4)
d <- expand.grid(dose = c(0.01, 0.1, 0.3, 1, 3, 10, 30, 100), g = factor(c("a", "b", "c")))
hill <- function(x, baseline, plateau, ec50, slope) {
  baseline + (plateau - baseline) / (1 + (ec50 / x)^slope)
}
d$y <- round(hill(d$dose, 100, c(5, 10, 20)[d$g], c(0.7, 2, 4)[d$g], 1.2) + rnorm(24, 0, 3), 2)
exact <- nls.control(tol = 1e-7, maxiter = 500, nDcentral = TRUE)
fit <- function(model, start) nls(model, d, start, exact)
three <- c(1, 1, 1)
common <- fit(y ~ hill(dose, b, p, e, s), list(p = 9, e = 2, s = 1, b = 100))
parallel <- fit(y ~ hill(dose, b, p, e[g], s), list(e = three, b = 100, p = 9, s = 1))
baseline <- fit(
  y ~ hill(dose, b, p[g], e[g], s[g]), list(p = 9 * three, e = c(1, 2, 4), s = three, b = 100)
)
report <- function(m) {
  list(coef = unname(coef(m)), stderr = unname(sqrt(diag(vcov(m)))), rss = deviance(m),
       limits = unname(confint(m)))
}
by_drc <- drm(y ~ dose, g, data = d, fct = LL.4(), pmodels = list(~1, ~1, ~1, ~ g - 1),
              control = drmc(relTol = 1e-14))
potency <- EDcomp(by_drc, c(50, 50), display = FALSE)
jsonlite::write_json(list(
  data = as.list(d), parallel = report(parallel), baseline = report(baseline),
  pvalues = c(anova(common, parallel)[2, 6], anova(parallel, baseline)[2, 6]),
  potency = unname(potency[1, 1:2])
), "shared_curves.json", digits = 10, auto_unbox = TRUE)
