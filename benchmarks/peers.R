# Times R on the jobs of the grouped, likelihood and shape jobs, in seconds. Loops are scaled from a sample.
suppressMessages({library(lme4); library(geepack)})
set.seed(0)
g <- rep(1:30, each = 4)
x <- rnorm(120)
looped <- function(name, fits, sample, fit) {
  seconds <- system.time(for (i in 1:sample) suppressMessages(fit(rnorm(120) + rnorm(30)[g])))[["elapsed"]]
  cat(name, seconds * fits / sample, "\n")
}
looped("lmer, intercept", 20000, 100, function(y) lmer(y ~ x + (1 | g)))
looped("glmer", 2000, 30, function(y) glmer(runif(120) < plogis(y) ~ x + (1 | g), family = binomial))
looped("geese.fit", 20000, 300, function(y) geese.fit(cbind(1, x), y, g, corstr = "exchangeable"))
X <- matrix(rnorm(600), 200)
stacked <- function(name, fit) {
  seconds <- system.time(for (i in 1:300) fit(c(X %*% c(1, 1.5, 2)) + rnorm(200)))[["elapsed"]]
  cat(name, seconds * 20000 / 300, "\n")
}
levels <- function(y) cut(y + 2 * rnorm(200), c(-Inf, -1.5, 1.5, Inf))
stacked("nnet", function(y) nnet::multinom(levels(y) ~ X, Hess = TRUE, trace = FALSE))
stacked("ordinal", function(y) ordinal::clm.fit(levels(y), cbind(`(Intercept)` = 1, X)))
stacked("survival", function(y) survival::survreg(survival::Surv(pmax(y, -1), y > -1, type = "left") ~ X, dist = "gaussian"))
Z <- matrix(rnorm(1200), 300)
life <- rexp(300, exp(Z %*% seq(0.5, -0.2, length = 4)))
limit <- rexp(300, 0.4)
times <- survival::Surv(pmin(life, limit), life <= limit)
control <- survival::coxph.control()
bare <- function() survival::coxph.fit(Z, times, NULL, NULL, NULL, control, NULL, "efron", NULL, resid = FALSE)
cat("coxph.fit", system.time(for (i in 1:20000) bare())[["elapsed"]], "\n")
z <- X[, 1]
stacked("mgcv", function(y) mgcv::bam(y + sin(2 * z) ~ s(z, bs = "ps") + X[, 2]))
t <- sort(runif(600, 0, 10))
bent <- approx(c(0, 2, 5, 8, 10), c(0, 3, 1, 4, 3), t)$y + 0.3 * rnorm(600)
cat("segmented, 3 breaks", min(replicate(3, system.time(segmented::segmented(lm(bent ~ t), npsi = 3))[["elapsed"]])), "\n")
if (length(commandArgs(TRUE))) quit()  # any argument leaves out two minutes
a <- sample(5000, 1e5, TRUE)
b <- sample(2000, 1e5, TRUE)
x <- rnorm(1e5)
y <- rnorm(5000)[a] + rnorm(2000)[b] / 2 + rnorm(1e5)
cat("lmer, crossed", system.time(lmer(y ~ x + (1 | a) + (1 | b)))[["elapsed"]], "\n")
