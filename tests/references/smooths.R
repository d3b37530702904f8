# Writes smooths.json, with mgcv 1.8.41 and glmnet 4.1.6:
#   Rscript smooths.R
suppressMessages({library(mgcv); library(glmnet); library(jsonlite)})
set.seed(1)
n <- 150
d <- data.frame(x = round(runif(n), 3), z = round(runif(n), 3), hour = round(runif(n, 0, 24), 2),
                arm = factor(rep(c("a", "b", "c"), n / 3)))
shape <- with(d, sin(5 * x) * c(1, 0.5, -1)[arm] + 0.6 * cos(2 * pi * (hour - 3) / 24) + 0.5 * cos(5 * z))
d$y <- round(shape + rnorm(n, 0, 0.6), 3)
d$count <- rpois(n, 3 * exp(shape / 2))
d$flag <- rbinom(n, 1, plogis(1.5 * shape))
found <- list(data = d)

day <- list(hour = c(0, 24))
new <- data.frame(x = c(0.1, 0.5, 0.9), z = 0.4, hour = c(0, 13.5, 23.9), arm = c("a", "b", "c"))
described <- function(fit) {
  band <- predict(fit, new, se.fit = TRUE)
  table <- summary(fit)$s.table
  list(linear = I(unname(summary(fit)$p.coeff)), df = I(unname(table[, 1])), rank = I(unname(table[, 2])),
       pvalue = I(unname(table[, 4])), mean = as.numeric(band$fit), error = as.numeric(band$se.fit))
}
plain <- gam(y ~ s(z, bs = "ps"), data = d, method = "REML")
cycle <- gam(y ~ s(z, bs = "ps") + s(hour, bs = "cp"), data = d, knots = day, method = "REML")
found$plain <- described(plain)
found$cycle <- described(cycle)
found$levels <- described(gam(y ~ arm + s(x, bs = "ps", by = arm), data = d, method = "REML"))
found$cycles <- described(gam(y ~ arm + s(hour, bs = "cp", k = 7, by = arm), data = d, knots = day, method = "REML"))
found$count <- described(bam(count ~ arm + s(x, bs = "ps", by = arm) + s(hour, bs = "cp"), poisson, d, knots = day))
found$flag <- described(bam(flag ~ s(z, bs = "ps") + s(hour, bs = "cp"), binomial, d, knots = day))
# Without edf2, mgcv's analysis of deviance takes the smoothness as known.
plain$edf2 <- cycle$edf2 <- NULL
found$compare <- as.list(anova(plain, cycle, test = "F")[2, c("Df", "Deviance", "F", "Pr(>F)")])

# glmnet rescales the factors to a mean of 1, and a Gaussian's ridge by the spread of y.
X <- with(d, cbind(x, z, hour, xz = x * z, wave = sin(5 * x), cycle = cos(hour / 4)))
factors <- c(0, 2, 0.5, 1, 0, 3)
for (family in c("gaussian", "binomial", "poisson")) {
  y <- d[[c(gaussian = "y", binomial = "flag", poisson = "count")[family]]]
  net <- function(...) glmnet(X, y, family, penalty.factor = factors, thresh = 1e-20, maxit = 1e7, ...)
  ratio <- if (family == "gaussian") 1 else 0.6
  found[[paste("net", family)]] <- list(
    coef = as.numeric(coef(net(alpha = ratio, lambda = 0.02 * mean(factors)))),
    first = net(nlambda = 5)$lambda[1] / mean(factors))
}
write_json(found, "smooths.json", digits = 10, auto_unbox = TRUE, dataframe = "columns")
