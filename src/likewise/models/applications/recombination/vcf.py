"""Phased SNP calls from a VCF or BCF file, with its filters and phase sets."""

from collections import Counter
from os import PathLike
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from likewise.errors import DataError
from likewise.numerics.arrays import Array
from likewise.numerics.nearest import find_nearest

if TYPE_CHECKING:
    from cyvcf2 import Variant

#: The label of a call that has no PS value.
_NO_PHASE_SET = -1
_PASSING = ["PASS", ".", ""]
_NOTES = {
    "filtered": "Skipped {:,} variants whose FILTER is not PASS.",
    "not_snp": "Skipped {:,} variants that are not SNPs with two alleles.",
    "failed_calls": "Set {:,} genotypes whose FT is not PASS to missing.",
}


class SiteCalls(NamedTuple):
    """Sites as they were read."""

    positions: Array
    #: Shape (sites, haplotypes): 0, 1 or NaN.
    calls: Array
    #: The label of each call's phase set, or None if there are no phase sets.
    phase_sets: Array | None
    notes: list[str]


def read_vcf(path: str | PathLike[str], region: str | None) -> SiteCalls:
    """Read the biallelic SNPs in `region` that pass the filters."""
    try:
        from cyvcf2 import VCF
    except ImportError:
        raise DataError(
            "Reading a VCF file needs the package cyvcf2: install likewise[vcf]."
        ) from None
    name, start, stop = _parse_region(region)
    positions, rows, labels, chromosomes = [], [], [], set()
    counts = Counter[str]()
    try:
        for site in VCF(str(path)):
            if (name and name != site.CHROM) or not start <= site.POS <= stop:
                continue
            if site.FILTER is not None:
                counts["filtered"] += 1
            elif len(site.ALT) != 1 or not site.is_snp:
                counts["not_snp"] += 1
            else:
                positions.append(site.POS)
                rows.append(_read_genotypes(site, counts))
                labels.append(_read_phase_sets(site, len(rows[-1])))
                chromosomes.add(site.CHROM)
    except Exception as error:  # The reader raises plain exceptions for a damaged file.
        raise DataError(f"Cannot read {path} as a VCF file with genotypes: {error}") from None
    notes = [note.format(counts[key]) for key, note in _NOTES.items() if counts[key]]
    if counts["unphased"]:
        raise DataError(
            f"{path} has {counts['unphased']:,} heterozygous calls that are not phased. Phase it "
            "first."
        )
    if not rows:
        where = f" in region={region!r}" if region else ""
        raise DataError(" ".join([f"{path} has no usable SNPs{where}.", *notes]))
    if len(chromosomes) != 1 or len({row.shape for row in rows}) != 1:
        raise DataError(
            "Name one chromosome of one ploidy with region=. Those with SNPs: "
            f"{', '.join(sorted(chromosomes)[:5])}."
        )
    order = np.argsort(positions, kind="stable")
    coordinates, genotypes = np.array(positions, float)[order], np.array(rows)[order]
    calls = genotypes.reshape(len(rows), -1)
    is_present = (calls >= 0).any(axis=0)
    phase_sets = None
    if any((row != _NO_PHASE_SET).any() for row in labels):
        by_sample = _extend_phase_sets(coordinates, genotypes, np.array(labels)[order])
        phase_sets = np.repeat(by_sample, genotypes.shape[2], axis=1)[:, is_present]
    calls = calls[:, is_present]
    return SiteCalls(coordinates, np.where(calls < 0, np.nan, calls), phase_sets, notes)


def _parse_region(region: str | None) -> tuple[str, float, float]:
    name, _, span = (region or "").partition(":")
    limits = pd.to_numeric(
        span.replace(",", "").split("-") if span else [0, np.inf], errors="coerce"
    )
    if len(limits) != 2 or np.isnan(limits).any():
        raise DataError(f"region must be like 'chr2' or 'chr2:10000-50000', not {region!r}.")
    return name, limits[0], limits[1]


def _read_genotypes(site: Variant, counts: Counter[str]) -> Array:
    """Return calls (samples, ploidy), negative if missing. Add failures to `counts`."""
    genotypes = site.genotype.array()
    calls, is_phased = genotypes[:, :-1].astype(np.int8), genotypes[:, -1] > 0
    if "FT" in site.FORMAT:
        has_failed = ~np.isin(site.format("FT"), _PASSING)
        calls[has_failed] = -1
        counts["failed_calls"] += int(has_failed.sum())
    is_heterozygous = (calls == 0).any(axis=1) & (calls == 1).any(axis=1)
    counts["unphased"] += int(np.sum(is_heterozygous & ~is_phased))
    # In an unphased call such as ./1, the allele could be on either haplotype.
    calls[~is_phased & (calls == -1).any(axis=1)] = -1
    return calls


def _read_phase_sets(site: Variant, sample_count: int) -> Array:
    if "PS" not in site.FORMAT:
        return np.broadcast_to(np.int32(_NO_PHASE_SET), sample_count)
    values = site.format("PS").reshape(sample_count, -1)[:, 0]
    if values.dtype.kind in "SU":
        # Some files declare PS as text. Only the equality of two labels matters.
        hashes = pd.util.hash_array(values.astype(object)) >> np.uint64(33)
        values = np.where(np.isin(values, [".", ""]), _NO_PHASE_SET, hashes.astype(np.int32))
    return np.where(values >= 0, values, _NO_PHASE_SET).astype(np.int32)


def _extend_phase_sets(positions: Array, genotypes: Array, labels: Array) -> Array:
    """Give each call that needs no phasing and has no PS the label of the sample's nearest other.

    Pairs are then used according to where they lie. To keep every pair with a homozygous site,
    and drop only double heterozygotes, would select pairs by their alleles.
    """
    needs_phase = (genotypes != genotypes[..., :1]).any(axis=2) & (genotypes != -2).all(axis=2)
    for sample, column in enumerate(labels.T):
        is_anchor = needs_phase[:, sample] | (column != _NO_PHASE_SET)
        if is_anchor.any():
            nearest = find_nearest(positions[is_anchor], positions[~is_anchor])
            column[~is_anchor] = column[is_anchor][nearest]
    return labels
