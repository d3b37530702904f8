# Writes likelihoods.json, with nnet 7.3.18, MASS 7.3.58, survival 3.5.3, polycor 0.8.1, AER 1.2.10
# and ordinal 2022.11.16:
#   Rscript likelihoods.R <the folder of real data sets>
suppressMessages({library(MASS); library(AER); library(jsonlite)})
read <- function(name) read.csv(file.path(commandArgs(TRUE)[1], paste0(name, ".csv")))
describe <- function(fit, coef = stats::coef(fit), order = seq_along(coef)) {
  list(coef = unname(coef[order]), stderr = unname(sqrt(diag(vcov(fit)))[order]), loglik = as.numeric(logLik(fit)))
}
found <- list()

housing <- read("housing")
housing$Sat <- ordered(housing$Sat, c("Low", "Medium", "High"))
satisfied <- Sat ~ Infl + Type + Cont
fit <- nnet::multinom(satisfied, housing, Freq, reltol = 1e-16, maxit = 1000, Hess = TRUE, trace = FALSE)
found$multinomial <- c(describe(fit, c(t(coef(fit)))), list(fitted = fitted(fit)[4, ]))
for (link in c("logit", "probit")) {
  fit <- ordinal::clm(satisfied, data = housing, weights = Freq, link = link)
  found[[link]] <- describe(fit, order = c(3:8, 1:2))
}
found$polr <- fitted(polr(satisfied, housing, Freq, control = list(reltol = 1e-16)))[4, ]

affairs <- read("affairs")
affairs$cluster <- seq_len(nrow(affairs)) %% 40
cheated <- affairs ~ age + yearsmarried + religiousness + occupation + rating
scaled <- function(fit) describe(fit, c(coef(fit), log(fit$scale)))
found$tobit <- scaled(fit <- tobit(cheated, data = affairs))
found$sandwich <- unname(sqrt(diag(sandwich(fit))))
found$clustered <- unname(sqrt(diag(vcovCL(fit, affairs$cluster, "HC1"))))
for (dist in c("gaussian", "logistic", "extreme")) {
  found[[dist]] <- scaled(tobit(cheated, 0, 4, dist, data = affairs))
}
tight <- list(reltol = 1e-15, maxit = 5000)
fit <- polycor::polychor(affairs$religiousness, affairs$rating, ML = TRUE, std.err = TRUE, control = tight)
found$polychoric <- list(coef = fit$rho, stderr = sqrt(fit$var[1, 1]), cuts = unname(rbind(fit$row.cuts, fit$col.cuts)))
fit <- polycor::polyserial(affairs$age, affairs$rating, ML = TRUE, std.err = TRUE, control = tight)
found$polyserial <- list(coef = fit$rho, stderr = sqrt(fit$var[1, 1]), cuts = unname(fit$cuts))

found$hours <- scaled(tobit(hours ~ education + experience + age + youngkids, data = read("psid1976")))
found$clogit <- describe(clogit(choice == "yes" ~ mode + gcost + wait + strata(individual), read("travelmode")))

precise <- nls.control(tol = 1e-7, maxiter = 500, warnOnly = TRUE)
treated <- subset(read("puromycin"), state == "treated")
fit <- nls(rate ~ SSmicmen(conc, Vm, K), treated, control = precise)
found$puromycin <- c(describe(fit), list(profile = unname(suppressMessages(confint(fit)))))
found$dnase <- describe(nls(density ~ A + (B - A) * plogis(s * (log(conc) - m)), subset(read("dnase"), Run == 1),
                            c(A = 0, B = 2.4, m = 1.5, s = 1), control = precise))
write_json(found, "likelihoods.json", digits = 12, auto_unbox = TRUE)
