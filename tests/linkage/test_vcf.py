"""VCF filters and phase sets."""

import numpy as np
import pytest

import likewise as lw
from likewise.models.applications.recombination import coalescent

pytest.importorskip("cyvcf2", reason="cyvcf2 is absent; it has no wheel for Python 3.15")

SAMPLE = coalescent.simulate_haplotypes(24, 20, 120, 1, np.random.default_rng(0))[0]
POSITIONS = (50_000 * SAMPLE.positions).astype(int) + np.arange(1, len(SAMPLE.positions) + 1)
GENOTYPES = SAMPLE.unpack_calls().astype(int).reshape(-1, 12, 2)
BLOCKS = POSITIONS // 10_000


def write_vcf(path, genotypes, extra=None, filters="PASS", field="PS", kind="Integer"):
    """`extra` holds a value of the FORMAT `field` for each site and sample."""
    names = "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT".split()  # noqa: SIM905
    lines = [
        "##fileformat=VCFv4.2",
        "##contig=<ID=1>",
        '##FILTER=<ID=LowQual,Description="Low quality">',
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        f'##FORMAT=<ID={field},Number=1,Type={kind},Description="Extra">',
        "\t".join([*names, *(f"s{k}" for k in range(12))]),
    ]
    extra = np.broadcast_to("." if extra is None else extra, genotypes.shape[:2])
    filters = np.broadcast_to(filters, len(POSITIONS))
    for position, status, calls, values in zip(POSITIONS, filters, genotypes, extra, strict=True):
        cells = [f"{a}|{b}:{value}" for (a, b), value in zip(calls, values, strict=True)]
        lines.append("\t".join([f"1\t{position}\t.\tA\tT\t.\t{status}\t.\tGT:{field}", *cells]))
    path.write_text("\n".join(lines) + "\n")
    return path


def compute_loglik(*data):
    return lw.models.recombination(*data).loglik({"rho": 4e-4}).value


def flip_phases(blocks):
    flips = np.random.default_rng(1).random((blocks.max() + 1, 12, 1)) < 0.5
    return np.where(flips[blocks], GENOTYPES[..., ::-1], GENOTYPES)


def test_filtered_sites_are_skipped(tmp_path):
    filters = np.resize(["PASS", ".", "LowQual"], len(POSITIONS))
    path, kept = write_vcf(tmp_path / "a.vcf", GENOTYPES, filters=filters), filters != "LowQual"
    assert compute_loglik(path) == compute_loglik(SAMPLE.unpack_calls()[kept].T, POSITIONS[kept])
    assert f"{np.sum(~kept)} variants whose FILTER" in lw.models.recombination(path).notes[0]
    with pytest.raises(lw.DataError, match=r"no usable SNPs.*FILTER"):
        lw.models.recombination(write_vcf(path, GENOTYPES, filters="LowQual"))


def test_filtered_genotypes_are_missing(tmp_path):
    failed = np.random.default_rng(0).random(GENOTYPES.shape[:2]) < 0.1
    statuses = np.where(failed, "LowQual", np.resize(["PASS", "."], 12))
    path = write_vcf(tmp_path / "a.vcf", GENOTYPES, statuses, field="FT", kind="String")
    calls = np.where(failed[..., None], -1, GENOTYPES).reshape(-1, 24)
    assert compute_loglik(path) == compute_loglik(calls.T, POSITIONS)


@pytest.mark.parametrize("kind", ["Integer", "String"])
@pytest.mark.parametrize("blocks", [BLOCKS, np.arange(len(POSITIONS)) % 2], ids=["runs", "mixed"])
def test_phase_sets_are_separate_regions(tmp_path, blocks, kind):
    path = write_vcf(tmp_path / "a.vcf", flip_phases(blocks), 1 + blocks[:, None], kind=kind)
    models = [lw.models.recombination(path, neighbours=1000)] + [
        lw.models.recombination(
            SAMPLE.unpack_calls()[blocks == k].T, POSITIONS[blocks == k], neighbours=99
        )
        for k in np.unique(blocks)
    ]
    whole, *parts = (model.loglik({"rho": 4e-4}).value for model in models)
    # The parts have their own bands of distance, so the sum is not exact.
    assert whole == pytest.approx(sum(parts), rel=5e-5)
    assert compute_loglik(path) == pytest.approx(
        compute_loglik(write_vcf(tmp_path / "b.vcf", GENOTYPES, 1 + blocks[:, None])), rel=1e-9
    )


def test_homozygous_calls_need_no_phase_set_and_saved_fits_keep_the_sets(tmp_path):
    labels = np.where(np.ptp(GENOTYPES, axis=2), (1 + BLOCKS[:, None]).astype(str), ".")
    path = write_vcf(tmp_path / "a.vcf", flip_phases(BLOCKS), labels)
    expected = compute_loglik(write_vcf(tmp_path / "b.vcf", GENOTYPES, labels))
    assert compute_loglik(path) == pytest.approx(expected, rel=1e-3)
    fit = lw.models.recombination(path).fit()
    fit.save(tmp_path / "fit.lw")
    loaded = lw.load(tmp_path / "fit.lw")
    assert loaded.likelihood.compute_value(fit.x) == pytest.approx(fit.loglik)
    simulated = fit.simulate(1, seed=0).filter(like="phase_set_")
    assert (simulated.nunique() > 1).all()
    assert simulated.shape[1] == 24
