# Rscript tests/references/repeated.R > tests/references/repeated.json
# Draws a trial with dropout and a table of overdispersed counts, and fits them by nlme and glmmTMB.
suppressMessages({library(nlme); library(glmmTMB); library(jsonlite)})
set.seed(1)
trial <- expand.grid(week = 1:4, id = 1:24)
trial$arm <- trial$id %% 2
trial$base <- round(rnorm(24), 2)[trial$id]
trial$w <- sample(1:3, 96, TRUE)
shape <- chol(outer(1.4^(0:3), 1.4^(0:3)) * 0.6^abs(outer(1:4, 1:4, "-")))
trial$y <- round(trial$base + c(t(matrix(rnorm(96), 24) %*% shape)) / sqrt(trial$w), 3)
trial <- trial[trial$week <= sample(c(2, 3, 4, 4, 4, 4), 24, TRUE)[trial$id] & runif(96) > 0.08, ]
trial$spread <- 1 / trial$w

repeated <- function(residual, method) {
  fit <- gls(y ~ arm + base + week, trial, method = method,
    correlation = (if (residual == "unstructured") corSymm else corAR1)(form = ~ week | id),
    weights = if (residual == "ar1") varFixed(~spread) else
      varComb(varFixed(~spread), varIdent(form = ~ 1 | week)),
    control = glsControl(opt = "optim", msTol = 1e-15, msMaxIter = 1000))
  rows <- trial$id == names(which(table(trial$id) == 4))[1]
  sd <- attr(residuals(fit), "std")[rows] * sqrt(trial$w[rows])
  correlation <- corMatrix(fit$modelStruct$corStruct)[[as.character(trial$id[rows][1])]]
  # Under ML too, gls divides by the rows less the terms for its errors.
  share <- if (method == "ML") 1 - 4 / nrow(trial) else 1
  list(coef = unname(coef(fit)), stderr = unname(sqrt(diag(vcov(fit)) * share)),
    loglik = c(logLik(fit)), aic = AIC(fit), error_cov = unname(correlation * outer(sd, sd)))
}
fits <- list()
for (residual in c("unstructured", "ar1", "heterogeneous_ar1"))
  for (method in c("REML", "ML")) fits[[paste(residual, method)]] <- repeated(residual, method)

cells <- data.frame(donor = rep(1:12, 15), batch = rep(1:9, each = 20), x = round(rnorm(180), 2))
cells$size <- round(rnorm(180, 0, 0.3), 2)
eta <- with(cells, 1.5 + size + (0.3 + rnorm(12, 0, 0.5)[donor]) * x + rnorm(12, 0, 0.7)[donor])
cells$y <- rnbinom(180, size = 3, mu = exp(eta + rnorm(9, 0, 0.4)[cells$batch]))
counts <- list()
for (random in c("(1 | donor)", "(1 + x | donor)", "(1 | donor) + (1 | batch)")) {
  fit <- glmmTMB(as.formula(paste("y ~ x + offset(size) +", random)), cells, family = nbinom2)
  table <- unname(coef(summary(fit))$cond)
  counts[[random]] <- list(coef = table[, 1], stderr = table[, 2], loglik = c(logLik(fit)),
    aic = AIC(fit), dispersion = 1 / sigma(fit),
    sd = unname(unlist(lapply(VarCorr(fit)$cond, attr, "stddev"))))
}
cat(toJSON(list(trial = as.list(trial[1:6]), repeated = fits, cells = as.list(cells), counts = counts),
  digits = 10, auto_unbox = TRUE), "\n")
