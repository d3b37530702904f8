# Writes shapes.json, with glmnet 4.1.6, pls 2.8.1, segmented 1.6.2 and mgcv 1.8.41:
#   Rscript shapes.R <the folder of real data sets>
suppressMessages({library(glmnet); library(segmented); library(mgcv); library(jsonlite)})
read <- function(name) read.csv(file.path(commandArgs(TRUE)[1], paste0(name, ".csv")))
found <- list()

affairs <- read("affairs")
X <- as.matrix(affairs[c("age", "yearsmarried", "religiousness", "occupation", "rating")])
for (family in c("binomial", "poisson")) {
  y <- if (family == "binomial") affairs$affairs > 0 else affairs$affairs
  found[[paste("net", family)]] <- as.numeric(coef(glmnet(X, y, family, alpha = 0.6, lambda = 0.04, thresh = 1e-20)))
}
found$pls <- as.numeric(coef(pls::plsr(affairs$affairs ~ X, 2), intercept = TRUE))
found$pcr <- as.numeric(coef(pls::pcr(affairs$affairs ~ X, 2), intercept = TRUE))

down <- read("down")
down$rate <- log(down$cases / down$births)
fit <- segmented(lm(rate ~ age, down, weights = cases), control = seg.control(tol = 1e-14, seed = 1))
found$down <- list(coef = unname(c(coef(fit)[1:3], fit$psi[2])), stderr = unname(sqrt(diag(vcov(fit)))), rss = deviance(fit))

smoothed <- function(fit, rows) {
  band <- predict(fit, rows, se.fit = TRUE)
  list(coef = I(unname(coef(fit)[1:fit$nsdf])), stderr = I(unname(sqrt(diag(vcov(fit)))[1:fit$nsdf])),
       df = sum(fit$edf), mean = as.numeric(band$fit), error = as.numeric(band$se.fit))
}
found$mcycle <- smoothed(gam(accel ~ s(times, bs = "ps", k = 20), data = read("mcycle"), method = "REML"), data.frame(times = c(0, 15, 21, 40, 70)))
air <- na.omit(read("airquality"))
found$ozone <- smoothed(gam(Ozone ~ Month + s(Wind, bs = "ps") + s(Temp, bs = "ps"), data = air, method = "REML"), air[1:5, ])
# REML has a second optimum here, at which the curve in Temp is nearly straight.
two <- gam(log(Ozone) ~ s(Temp, bs = "ps") + s(Wind, bs = "ps"), data = read("airquality"), method = "REML")
found$optima <- list(df = summary(two)$edf, mean = as.numeric(predict(two, data.frame(Temp = c(57, 97), Wind = 10))))
women <- read("psid1976")
found$works <- smoothed(bam(participation == "yes" ~ youngkids + s(experience, bs = "ps"), binomial, women), women[1:5, ])
found$kids <- smoothed(bam(oldkids ~ education + s(age, bs = "ps"), poisson, women), women[1:5, ])
write_json(found, "shapes.json", digits = 12, auto_unbox = TRUE)
