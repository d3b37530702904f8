# Writes pooling.json: metafor's multivariate random-effects model of 14 pairs of estimates.
# Run it from this folder.
library(metafor)
set.seed(1)
n <- 14
roots <- lapply(1:n, function(i) round(matrix(rnorm(8), 4) * runif(1, 1.5, 5), 2))
covs <- lapply(roots, function(x) solve(crossprod(x)))
true <- matrix(rnorm(2 * n), n) %*% chol(matrix(c(1, -0.5, -0.5, 0.8), 2))
coef <- round(true + t(sapply(covs, function(v) rnorm(2) %*% chol(v))), 3)
rows <- data.frame(y = c(t(coef)), term = factor(rep(1:2, n)), fit = rep(1:n, each = 2))
model <- rma.mv(y, bldiag(covs), mods = ~ 0 + term, random = ~ term | fit, struct = "UN",
                data = rows, control = list(optimizer = "Nelder-Mead", reltol = 1e-15, maxit = 5000))
pooled <- matrix(fitted(model) + ranef(model)[[1]]$intrcpt, n, byrow = TRUE)
jsonlite::write_json(list(designs = roots, coef = coef, mean = c(model$beta), pooled = pooled),
                     "pooling.json", digits = 10)
