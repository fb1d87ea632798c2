# Writes peer.json, R's value of each expression on one table: Rscript peer.R
d <- data.frame(
  x = c(-2.5, -1, 0, 0.15, 0.5, 1.5, 2, 3, NA, 7.25, 10, NA),
  z = c(4, 1, 3, 5, NA, 2, 4.5, 3.5, 6, 1.5, 0.5, NA),
  s = c(TRUE, FALSE, NA, TRUE, FALSE, TRUE, NA, FALSE, FALSE, TRUE, TRUE, NA),
  k = c(1, 2, 3, 10, 2, 1, 3, 10, 2, 1, 3, 2),
  g = c("a", "b", "c", NA, "b", "a", "c", "c", "a", "b", "a", "c"),
  day = as.Date("2020-01-01") + c(0, 30, 31, 32, 59, 60, NA, 100, 200, 365, 366, 400)
)
expressions <- c(
  "z > 3 & s", "z > 3 | s", "x > 0 & z > 3 | s", "s | x > 0 & z > 3", "!x > 0", "!s & z > 3",
  "!(s & z > 3)", "!!s", "k + !s", "s == !x > 1", "xor(s, x > 0)", "s & NA", "s | NA", "k & x",
  "-x^2", "2^-x", "2^k^0.5", "-k %% 3", "2 * k %% 3", "x %% -2", "x %/% 2", "3 * k %/% 2",
  "2^-k * 3", "k - x - z", "k / 2 / 4", "-k + 5L", "sin(2 * pi * x)", "s + s", "T + F + k",
  "k %in% c(1, 10)", "x %in% c(0, NA)", "x %in% -1:2", "k %in% 1:2 * 2", "!g %in% c('a', 'b')",
  "g %in% 'c' | s", "k %in% c('1', '3')", "k %in% seq(1, 10, by = 3)", "k %in% (1:2 + 1)",
  "g == 'a'", "g != 'a'", "g < 'b'", "k == '10'", "s == TRUE", "factor(k) == 2",
  "ordered(g, levels = c('c', 'a', 'b')) >= 'a'",
  "day > '2020-02-01'", "day == '2020-02-01'", "'2020-03-01' <= day", "day + 1 > '2020-02-01'",
  "day - as.Date('2020-01-31')", "day < as.Date('01/03/2020', format = '%d/%m/%Y')",
  "is.na(x)", "!is.na(g)", "is.na(x + z)", "is.na(day)", "is.finite(1 / x)",
  "ifelse(is.na(x), 0, x)", "ifelse(s, x, z)", "ifelse(x > 0, log(abs(x)), NA)",
  "ifelse(k > 2, 'high', 'low')", "ifelse(is.na(g), 'none', g)", "ifelse(k > 2, s, FALSE)",
  "ifelse(k == 1, 'one', ifelse(s, g, NA))", "ifelse(is.na(x), mean(x, na.rm = TRUE), x)",
  "pmin(x, 2)", "pmax(x, z, 1)", "pmax(x, z, na.rm = TRUE)", "pmin(pmax(x, 0), Inf)",
  "log(k, 2)", "log(k, base = 3)", "round(x)", "round(x, 1)", "round(k * 5, digits = -1)",
  "ceiling(x)", "trunc(x)", "plogis(x)", "qlogis(k / 11)", "pnorm(x)", "qnorm(k / 11)",
  "atan2(x, k)", "asinh(x)", "gamma(k)", "lgamma(k)", "cospi(x)", "findInterval(x, c(0, 2))",
  "as.numeric(s)", "as.integer(x)", "as.logical(x)", "as.numeric(factor(k))",
  "as.numeric(factor(g))", "as.numeric(as.character(k))", "as.character(k)",
  "as.numeric(factor(g, levels = c('z', 'c', 'b', 'a')))", "as.factor(k)",
  "factor(k, c(10, 3, 2, 1), c('p', 'q', 'q', 'r'))", "relevel(factor(g), ref = 'b')",
  "interaction(g, k)", "toupper(g)", "substr(k, 1, 1)", "startsWith(g, 'a')",
  "cut(x, c(-1, 0, 2, 5))", "cut(x, c(5, -1, 0), include.lowest = TRUE)", "cut(k, 3)",
  "cut(x, breaks = c(-1, 0, 3), right = FALSE, include.lowest = TRUE)", "cut(k * 1234, 0:2 * 7e3)",
  "cut(x, c(-Inf, 0, Inf), labels = c('low', 'high'))", "cut(x, seq(-5, 10, 5), labels = FALSE)",
  "cut(k, quantile(k, 0:2 / 2), include.lowest = TRUE)", "is.na(cut(x, c(0, 2)))",
  "k / var(k)", "k / IQR(k)", "k > quantile(k, 0.3)", "scale(k, center = 2, scale = 4)"
)
evaluate <- function(text) {
  value <- eval(parse(text = text), d)
  if (is.factor(value) || is.character(value)) {
    list(values = as.character(value), levels = levels(factor(value)))
  } else {
    list(values = as.numeric(value))
  }
}

# Fitted values and predictions beyond the data, which do not depend on the basis of a spline.
curve <- data.frame(x = c(rep(0, 36), (1:24)^1.5 / 10), u = seq(0, 10, length.out = 60))
curve$y <- sqrt(curve$x) + sin(curve$u) + cos(1:60 * 7) / 3
grid <- data.frame(x = c(0, 0.3, 2, 11, 14), u = c(-1, 2, 3.5, 9, 12))
splines <- c(
  "bs(u, knots = c(6, 3))", "ns(u, knots = c(6, 3))", "bs(u, knots = c(6, 3, 3))",
  "ns(u, knots = c(6, 3, 3))", "ns(u, df = 1)", "ns(u, 4)", "bs(u)", "bs(u, 4, degree = 1)",
  "ns(u, df = 3, Boundary.knots = c(1, 8))", "ns(x, df = 3)", "ns(x, df = 4)", "bs(x, df = 5)",
  "ns(-x, df = 4)"
)
library(splines)
predict_spline <- function(text) {
  unname(suppressWarnings(predict(lm(paste("y ~", text), curve), grid)))
}
result <- list(
  table = as.list(d), expressions = sapply(expressions, evaluate, simplify = FALSE),
  curve = as.list(curve), grid = as.list(grid),
  splines = sapply(splines, predict_spline, simplify = FALSE)
)
jsonlite::write_json(result, "peer.json", digits = 12, na = "null")
