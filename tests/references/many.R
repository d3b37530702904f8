# Writes many.json: limma's moderated fits, brglm2's Firth fits, metafor's pooling and R's MANOVA.
# Run it in this folder.
suppressMessages({library(limma); library(brglm2); library(metafor); library(jsonlite)})
set.seed(1)
genes <- 120
design <- cbind(1, rep(0:1, 4), round(rnorm(8), 2))
level <- runif(genes, 2, 12)
noise <- function(sd) round(t(level + matrix(rnorm(genes * 8), genes) * sd), 3)
varied <- noise(sqrt(6 / rchisq(genes, 6)) * exp(-level / 8) * rep(c(6, 1), c(4, genes - 4)))
gappy <- varied
gappy[cbind(sample(8, 40, TRUE), sample(genes, 40))] <- NA
responses <- list(varied = varied, gappy = gappy, equal = noise(0.5))

moderated <- list()
for (name in names(responses)) for (trend in c(FALSE, TRUE)) for (robust in c(FALSE, TRUE)) {
  fit <- eBayes(lmFit(t(responses[[name]]), design), trend = trend, robust = robust)
  moderated[[length(moderated) + 1]] <- list(
    data = name, trend = trend, robust = robust, pvalue = fit$p.value[, 2],
    df_prior = pmin(fit$df.prior, 1e300), var_prior = fit$s2.prior
  )
}

x <- round(matrix(rnorm(40), 20), 2)
outcomes <- list(separated = 1 * (x[, 1] > 0), mixed = rbinom(20, 1, 0.4), none = numeric(20))
firth <- function(y, family, weights = rep(1, 20)) {
  fit <- glm(y ~ x, family, weights = weights, method = "brglmFit", type = "MPL_Jeffreys",
             epsilon = 1e-10, maxit = 5000, slowit = 0.3)
  list(y = y, family = family, weights = weights, coef = coef(fit), stderr = sqrt(diag(vcov(fit))))
}
firths <- c(lapply(outcomes, firth, "binomial"), list(
  trials = firth(rbinom(20, 1:20, 0.05) / 1:20, "binomial", 1:20),
  counts = firth(rpois(20, 2) * (x[, 2] > 1), "poisson")
))

plain <- lmFit(t(varied), design)
pooled <- rma(plain$coefficients[, 1], sei = plain$stdev.unscaled[, 1] * plain$sigma,
              control = list(threshold = 1e-12))

arm <- factor(rep(1:4, 5))
Y <- round(matrix(rnorm(60), 20) + as.integer(arm) / 3, 2)
tests <- c(pillai = "Pillai", wilks = "Wilks", hotelling = "Hotelling-Lawley", roy = "Roy")
criteria <- lapply(tests, function(test) summary(manova(Y ~ x[, 1] + arm), test = test)$stats[2, 2:6])

write_json(list(
  design = design[, -1], responses = responses, moderated = moderated, x = x, firth = firths,
  pooled = list(mean = pooled$beta[1], tau = sqrt(pooled$tau2), estimate = blup(pooled)$pred,
                stderr = blup(pooled)$se),
  Y = Y, manova = criteria
), "many.json", digits = I(10), auto_unbox = TRUE, na = "null")
