# Times limma on the job "moderate 200k responses of 40 rows": the best of three runs, in seconds.
library(limma)
design <- cbind(1, matrix(rnorm(80), 40))
Y <- matrix(rnorm(8e6), 2e5) * exp(rnorm(2e5) / 3)
cat(min(replicate(3, system.time(eBayes(lmFit(Y, design)))[["elapsed"]])), "\n")
