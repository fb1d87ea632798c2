"""Response families, link functions and covariance kernels."""
