# Writes breaks.json, with strucchange 1.5.3:  Rscript breaks.R
suppressMessages({library(strucchange); library(jsonlite)})
set.seed(0)

described <- function(X, y, h) {
  formula <- if (ncol(X)) y ~ X else y ~ 1
  all <- breakpoints(formula, h = h)
  table <- summary(all)
  rows <- floor(if (h < 1) h * length(y) else h)
  test <- sctest(Fstats(formula, from = rows, to = length(y) - rows))
  list(
    X = unname(X), y = y, min_size = h, positions = I(as.numeric(na.omit(all$breakpoints))),
    partitions = lapply(seq_len(nrow(table$breakpoints)), function(m) I(breakpoints(all, m)$breakpoints)),
    rss = unname(table$RSS["RSS", ]), bic = unname(table$RSS["BIC", ]), coef = unname(coef(all, breaks = 2)),
    sup_f = unname(test$statistic), pvalue = unname(test$p.value)
  )
}

found <- list(nile = described(matrix(0, 100, 0), as.numeric(Nile), 0.15))
t <- 1:110
seasons <- round(cbind(t, sin(2 * pi * t / 23), cos(2 * pi * t / 23)), 3)
y <- seasons[, 2] - 2 * (t > 40) + 0.06 * pmax(t - 40, 0) - 1.5 * (t > 85) + rnorm(110, sd = 0.4)
found$seasons <- described(seasons, round(y, 2), 0.15)
x <- round(matrix(rnorm(160), 80), 2)
found$faint <- described(x, round(x[, 1] * (1 + 0.6 * (t[1:80] > 50)) + rnorm(80), 2), 14)
write_json(found, "breaks.json", digits = 12, auto_unbox = TRUE)
