# Writes survival.json. Run it in this folder: Rscript survival.R
library(survival)
library(jsonlite)

set.seed(32)
n <- 90
d <- data.frame(
  age = round(rnorm(n, 60, 9), 1),
  dose = round(rexp(n), 2),
  arm = sample(c("a", "b", "c"), n, TRUE),
  site = sample(c("north", "south", "west"), n, TRUE),
  family = sample(25, n, TRUE),
  w = round(runif(n, 0.3, 3), 2),
  shift = round(rnorm(n, 0, 0.3), 2)
)
life <- rexp(n, 0.1 * exp(0.04 * (d$age - 60) + 0.3 * d$dose - 0.7 * (d$arm == "b")))
limit <- runif(n, 2, 25)
d$exact <- round(pmin(life, limit), 6)
d$time <- ceiling(d$exact)
d$died <- as.integer(life <= limit)
d$start <- floor(d$time * runif(n)^2)
new <- data.frame(age = c(50, 71), dose = c(0.2, 1.5), arm = c("b", "a"), site = c("west", "north"))
times <- c(0, 2, 4.5, 9)

describe <- function(response, more = "", ...) {
  formula <- as.formula(paste(response, "~ age + dose + arm", more))
  control <- coxph.control(eps = 1e-12, toler.chol = 1e-13)
  fit <- do.call(coxph, list(formula, quote(d), robust = FALSE, control = control, ...))
  robust <- update(fit, robust = TRUE, id = seq_len(n))
  clustered <- update(fit, robust = TRUE, cluster = family)
  curves <- lapply(1:2, function(k) {
    found <- summary(survfit(fit, cbind(new[k, ], shift = 0), conf.type = "log-log"), times, extend = TRUE)
    list(estimate = found$surv, stderr = found$std.err, lower = found$lower, upper = found$upper)
  })
  scales <- c(km = "km", rank = "rank", identity = "identity", log = "log")
  list(
    coef = unname(coef(fit)),
    stderr = sqrt(diag(fit$var)),
    robust = sqrt(diag(robust$var)),
    clustered = sqrt(diag(clustered$var)),
    loglik = fit$loglik,
    bic = BIC(fit),
    concordance = unname(fit$concordance["concordance"]),
    curves = curves,
    proportional = lapply(scales, function(scale) unname(cox.zph(fit, scale)$table))
  )
}

cox <- list(
  untied = describe("Surv(exact, died)"),
  tied = describe("Surv(time, died)"),
  strata = describe("Surv(time, died)", "+ strata(site)"),
  weights = describe("Surv(time, died)", weights = quote(w)),
  entry = describe("Surv(start, time, died)"),
  everything = describe("Surv(start, time, died)", "+ strata(site) + offset(shift)", weights = quote(w))
)

matched <- clogit(died ~ age + dose + arm + strata(family), d, method = "exact", eps = 1e-12, toler.chol = 1e-13)
large <- clogit(died ~ age + dose + arm + strata(site), d, method = "exact", eps = 1e-12, toler.chol = 1e-13)
logit <- lapply(list(family = matched, site = large), function(fit) {
  list(coef = unname(coef(fit)), stderr = sqrt(diag(fit$var)), loglik = fit$loglik[2])
})

found <- list(data = d, new = new, times = times, cox = cox, clogit = logit)
writeLines(toJSON(found, dataframe = "columns", digits = I(12), auto_unbox = TRUE, na = "null"), "survival.json")
