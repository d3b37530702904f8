# Writes panels.json, which tests/estimators/test_panel_data.py reads.
# Usage: Rscript panels.R <folder with the data sets>
suppressMessages({library(plm); library(AER); library(clubSandwich); library(jsonlite)})
read <- function(name) read.csv(file.path(commandArgs(TRUE)[1], "real", paste0(name, ".csv")))
errors <- function(v) unname(sqrt(diag(as.matrix(v))))
out <- list()

grunfeld <- read("grunfeld")
within <- plm(inv ~ value + capital, grunfeld, index = c("firm", "year"), effect = "twoways")
out$grunfeld <- list(coef = unname(coef(within)), classical = errors(vcov(within)),
                     r2_within = unname(summary(within)$r.squared[1]))

produc <- read("produc")
model <- log(gsp) ~ log(pcap) + log(pc) + log(emp) + unemp
within <- plm(model, produc, index = c("state", "year"))
both <- lm(update(model, . ~ . + factor(state) + factor(year)), produc)
few <- coef_test(both, "CR2", cluster = produc$region, coefs = 2:5)
out$produc <- list(coef = unname(coef(within)), effects = unname(c(fixef(within))),
                   driscoll_kraay = errors(vcovSCC(within, maxlag = 2)),
                   newey_west = errors(vcovNW(within, maxlag = 2)), CR2 = few$SE, CR2_df = few$df_Satt)

petersen <- read("petersen")
pooled <- lm(y ~ x, petersen)
few <- coef_test(pooled, "CR2", cluster = petersen$year)
out$petersen <- list(CR2 = few$SE, CR2_df = few$df_Satt,
                     CR3 = errors(vcovCL(pooled, petersen$year, type = "HC3")))

cigarettes <- subset(read("cigarettes"), year == 1995)
demand <- ivreg(log(packs) ~ log(income / population / cpi) + log(price / cpi) |
                log(income / population / cpi) + I((taxs - tax) / cpi) + I(tax / cpi), data = cigarettes)
plain <- summary(demand, diagnostics = TRUE)
robust <- summary(demand, vcov = function(m) vcovHC(m, "HC1"), diagnostics = TRUE)
out$cigarettes <- list(coef = unname(coef(demand)), r2 = plain$r.squared,
                       classical = errors(plain$vcov), HC1 = errors(robust$vcov),
                       tests = unname(plain$diagnostics[, 3]), pvalues = unname(plain$diagnostics[, 4]),
                       robust_tests = unname(robust$diagnostics[1:2, 3]))
write_json(out, "panels.json", digits = 12, pretty = TRUE, auto_unbox = TRUE)
