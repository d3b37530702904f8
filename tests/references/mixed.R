# Writes mixed.json, with lme4 1.1.31, lmerTest 3.1.3, nlme 3.1.162 and geepack 1.3.9:
#   python simulated_groups.py | Rscript mixed.R <the folder of real data sets>
suppressMessages({library(lmerTest); library(geepack); library(jsonlite)})
read <- function(name) read.csv(file.path(commandArgs(TRUE)[1], paste0(name, ".csv")))
quietly <- function(x) suppressWarnings(suppressMessages(x))
tight <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-11))
exact <- glmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10), tolPwrss = 1e-13)

describe <- function(fit) {
  table <- coef(summary(fit))
  effects <- as.data.frame(ranef(fit))
  list(coef = table[, 1], stderr = table[, 2], df = if ("df" %in% colnames(table)) table[, "df"],
       loglik = as.numeric(logLik(fit)), aic = AIC(fit), fitted = head(fitted(fit)),
       variances = sort(as.data.frame(VarCorr(fit))$vcov),
       effects = sort(effects$condval), effect_errors = sort(effects$condsd))
}
linear <- function(formula, data, ...) quietly(lmer(formula, data, control = tight, ...))

sleep <- read("sleepstudy")
sleep$w <- 1 + seq_len(180) %% 3
sleep$stage <- c("a", "b", "c")[pmin(sleep$Days %/% 3, 2) + 1]
ragged <- sleep[seq_len(180) %% 7 != 0 & seq_len(180) %% 11 != 0, ]
cbpp <- read("cbpp")
cbpp$period <- factor(cbpp$period)
herds <- cbind(incidence, size - incidence) ~ period + (1 | herd)
found <- list(
  slope = describe(linear(Reaction ~ Days + (Days | Subject), sleep)),
  ml = describe(linear(Reaction ~ Days + (Days | Subject), sleep, REML = FALSE)),
  uncorrelated = describe(linear(Reaction ~ Days + (Days || Subject), sleep)),
  weighted = describe(quietly(lmer(Reaction ~ Days + (Days | Subject), ragged, weights = w, control = tight))),
  dyestuff2 = describe(linear(Yield ~ 1 + (1 | Batch), read("dyestuff2"))),
  pastes = describe(linear(strength ~ 1 + (1 | batch / cask), read("pastes"))),
  penicillin = describe(linear(diameter ~ 1 + (1 | plate) + (1 | sample), read("penicillin"))),
  cbpp = describe(glmer(herds, cbpp, binomial, control = exact)),
  quadrature = describe(glmer(herds, cbpp, binomial, nAGQ = 15, control = exact)),
  poisson = describe(glmer(incidence ~ period + offset(log(size)) + (1 | herd), cbpp, poisson, control = exact))
)
staged <- linear(Reaction ~ stage + (Days | Subject), ragged)
found$joint <- as.list(contestMD(staged, diag(3)[2:3, ])[1, c("DenDF", "F value", "Pr(>F)")])
found$contrast <- as.list(contest1D(staged, c(0, 1, -1))[1, c("df", "t value", "Pr(>|t|)")])
found$ratio <- quietly(anova(linear(Reaction ~ 1 + (Days | Subject), ragged), staged))$Chisq[2]

start <- c(Asym = 200, xmid = 725, scal = 350)
found$orange <- describe(nlmer(circumference ~ SSlogis(age, Asym, xmid, scal) ~ Asym | Tree, read("orange"), start = start))
dosed <- nlme::nlme(conc ~ SSfol(Dose, Time, lKe, lKa, lCl), read("theoph"), fixed = lKe + lKa + lCl ~ 1,
                    random = nlme::pdDiag(lKa + lCl ~ 1), groups = ~Subject, start = c(-2.4, 0.45, -3.2))
found$theoph <- list(coef = fixef(dosed), stderr = sqrt(diag(vcov(dosed))), loglik = as.numeric(logLik(dosed)), sigma = dosed$sigma)

ohio <- read("ohio")
for (corr in c("independence", "exchangeable", "ar1", "unstructured")) {
  fit <- geeglm(resp ~ age + smoke, binomial, ohio, id = id, corstr = corr, control = geese.control(epsilon = 1e-12, maxit = 200))
  found[[paste("ohio", corr)]] <- list(coef = coef(fit), stderr = sqrt(diag(vcov(fit))), correlation = I(fit$geese$alpha))
}

simulated <- read.csv(file("stdin"))
found$simulated <- lapply(split(simulated, simulated$kind), function(rows) {
  unname(sapply(split(rows, rows$fit), function(own) {
    formula <- as.formula(own$formula[1])
    tryCatch(as.numeric(logLik(quietly(
      if (own$kind[1] %in% c("binomial", "poisson")) glmer(formula, own, own$kind[1], control = glmerControl(tolPwrss = 1e-12))
      else lme4::lmer(formula, own)
    ))), error = function(e) NA)
  }))
})
write_json(found, "mixed.json", digits = 12, auto_unbox = TRUE, null = "null", na = "null")
