"""The structure of a survey: stages, weights, replicates and calibration."""
