# Writes scans.json: a fit of each predictor by lm with sandwich's HC3, by glm, and by coxph.
# Run it in this folder.
suppressMessages({library(sandwich); library(survival); library(jsonlite)})
set.seed(1)
n <- 80
G <- matrix(rbinom(n * 4, 2, 0.35), n)
age <- round(rnorm(n), 2)
e <- rbinom(n, 1, 0.4)
site <- sample(2, n, TRUE)
y <- round(age + 0.8 * G[, 1] * e + rnorm(n) * (1 + e), 2)
case <- rbinom(n, 1, plogis(0.5 * age + 0.5 * G[, 1] * e))
time <- ceiling(10 * rexp(n, exp(0.5 * age + 0.5 * G[, 2]))) + 1
event <- rbinom(n, 1, 0.75)
entry <- rbinom(n, 1, 0.3) * floor(time / 2)
G[5, 3] <- NA

each <- function(fit, terms, covariance = vcov) lapply(seq_len(ncol(G)), function(k) {
  model <- fit(G[, k])
  list(coef = I(unname(coef(model)[terms])), cov = unname(covariance(model)[terms, terms, drop = FALSE]))
})
tight <- coxph.control(eps = 1e-12, toler.chol = 1e-13)
both <- c("x", "x:e")
fits <- list(
  linear = each(function(x) lm(y ~ age + x * e), both, function(m) vcovHC(m, "HC3")),
  logit = each(function(x) glm(case ~ age + x * e, binomial, control = list(epsilon = 1e-14)), both),
  cox = each(function(x) coxph(Surv(time, event) ~ age + x, control = tight), "x"),
  stratified = each(
    function(x) coxph(Surv(entry, time, event) ~ age + x * e + strata(site), control = tight), both
  )
)
data <- list(G = G, age = age, e = e, site = site, y = y, case = case, time = time, event = event, entry = entry)
write_json(list(data = data, fits = fits), "scans.json", digits = NA, na = "null")
