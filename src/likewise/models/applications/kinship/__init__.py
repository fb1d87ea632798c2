"""Twins and other relatives: variance components and heritability."""
