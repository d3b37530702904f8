# The REML correlations in tests/test_gls.py.
library(nlme)
t <- setdiff(0:59, c(3, 4, 11, 20, 21, 22, 37, 50))
for (frequency in c(0.7, 2.3)) {
  y <- 0.05 * t + sin(frequency * t) + cos(t^2)
  fit <- gls(y ~ t, correlation = corAR1(form = ~t), control = glsControl(msTol = 1e-14))
  print(coef(fit$modelStruct$corStruct, unconstrained = FALSE), digits = 8)
}
