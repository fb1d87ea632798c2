# Writes sample.csv, a simulated three-stage survey, and peer.json, what R's survey makes of it.
# Run it in this folder: Rscript peer.R
suppressMessages(library(survey))
set.seed(1)
d <- expand.grid(person = 1:3, house = 1:3, psu = 1:4, stratum = 1:6)
d <- d[d$psu <= c(2, 3, 4, 4, 3, 2)[d$stratum] & (runif(nrow(d)) < 0.8 | d$person < 3), ]
n <- nrow(d)
cluster <- d$stratum * 4 + d$psu
d$N1 <- c(2, 9, 10, 30, 7, 12)[d$stratum]
d$N2 <- 3 + cluster %% 5
d$N3 <- 3 + d$house %% 2
d$w <- round(exp(rnorm(n, 3, 0.5)), 2)
d$x <- round(rnorm(n) + rnorm(30)[cluster] / 2, 3)
d$g <- sample(c("a", "b", "c"), n, TRUE)
d$sex <- sample(c("f", "m"), n, TRUE)
d$y <- round(10 + d$x + d$stratum + rnorm(30)[cluster] + rexp(n), 3)
d$count <- rpois(n, exp(0.5 + d$x / 2))
d$ill <- rbinom(n, 1, plogis(d$x - 1))
d$grade <- 1 + (d$x + rlogis(n) > -0.5) + (d$x + rlogis(n) > 1)
d$time <- ceiling(10 * rexp(n, exp(d$x / 2)))
d$status <- rbinom(n, 1, 0.75)
d$lonely <- ifelse(d$stratum == 3 & d$psu == 4, 7, ifelse(d$stratum == 4 & d$psu == 1, 8, d$stratum))
d$half <- d$psu %% 2
write.csv(d, "sample.csv", row.names = FALSE, quote = FALSE)

out <- list()
keep <- function(name, r) out[[name]] <<- c(coef(r), SE(r))
plain <- svydesign(~psu, strata = ~stratum, weights = ~w, data = d, nest = TRUE)
three <- svydesign(~psu + house + person, strata = ~stratum, fpc = ~N1 + N2 + N3, data = d, nest = TRUE)
keep("three stages", svytotal(~y, three))
keep("three stages, domain", svymean(~y, subset(three, x > 0.8)))
keep("factor", svymean(~g, plain))
keep("ratio by", svyby(~y, ~sex, plain, svyratio, denominator = ~time))
keep("contrast", svycontrast(svyby(~y, ~sex, plain, svymean, covmat = TRUE), c(-1, 1)))
out$logit <- confint(svyciprop(~ill, plain, method = "xlogit"))
out$beta <- confint(svyciprop(~ill, plain, method = "beta"))
keep("quantile", svyquantile(~y, subset(plain, sex == "f"), c(0.3, 0.6), qrule = "math"))
for (rule in c("certainty", "adjust", "average")) {
  options(survey.lonely.psu = rule)
  lonely <- svydesign(~psu, strata = ~lonely, weights = ~w, data = d, nest = TRUE)
  keep(rule, svytotal(~y, lonely))
  keep(paste(rule, "domain"), svytotal(~y, subset(lonely, stratum > 2 & lonely != 8)))
}
options(survey.lonely.psu = "fail")
totals <- c(4000, 1400, 1200, 2100)
raked <- calibrate(plain, ~g + sex, totals, calfun = "raking", epsilon = 1e-12)
keep("raked", svymean(~y, raked))
keep("raked domain", svytotal(~y, subset(raked, x > 0)))
keep("raked model", svyglm(y ~ x, raked))
keep("bounded", svymean(~y, calibrate(plain, ~g + sex, totals, calfun = "logit", bounds = c(0.6, 2), epsilon = 1e-12)))
jackknife <- as.svrepdesign(plain, "JKn")
tight <- glm.control(1e-14, 100)
keep("jackknife", svymean(~y, jackknife))
keep("jackknife raked", svymean(~y, calibrate(jackknife, ~g + sex, totals, calfun = "raking", epsilon = 1e-12, compress = FALSE)))
# A column named g hides a variable of survey's own in its replicate fits.
names(jackknife$variables)[names(d) == "g"] <- "group"
keep("jackknife poisson", svyglm(count ~ x + group, jackknife, family = quasipoisson, control = tight))
halves <- svydesign(~half, strata = ~stratum, weights = ~w, data = d, nest = TRUE)
keep("fay", svytotal(~y, as.svrepdesign(halves, "Fay", fay.rho = 0.3)))
keep("poisson", svyglm(count ~ x + g, three, family = quasipoisson, control = tight))
keep("gamma", svyglm(y ~ x, plain, family = Gamma, control = tight))
keep("ordinal", svyolr(factor(grade) ~ x, plain, control = list(reltol = 1e-15)))
for (ties in c("breslow", "efron")) keep(ties, svycoxph(Surv(time, status) ~ x + sex, plain, method = ties))
keep("jackknife cox", svycoxph(Surv(time, status) ~ x + sex, jackknife, method = "breslow"))
lines <- sprintf('  "%s": [%s]', names(out), sapply(out, function(v) toString(signif(unlist(v), 10))))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "peer.json")
