# Times strucchange on the jobs of break_jobs.py, in seconds. Loops are scaled from a sample.
suppressMessages(library(strucchange))
set.seed(0)
looped <- function(fits, rows, terms, sample) {
  X <- matrix(rnorm(rows * (terms - 1)), rows)
  seconds <- system.time(for (i in 1:sample) {
    y <- rowSums(X) + 1.5 * (i %% 2) * (1:rows > 0.6 * rows) + rnorm(rows)
    sctest(Fstats(y ~ X))
    breakpoints(y ~ X)
  })[["elapsed"]]
  cat("strucchange", fits, rows, terms, seconds * fits / sample, "\n")
}
looped(20000, 200, 4, 10)
looped(3000, 500, 7, 2)
