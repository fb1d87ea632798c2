"""Compiled kernels run where no cache directory can be written."""

from numba.core import caching

from likewise.numerics.compilation import make_compiler


def add_one(x):
    return x + 1


def test_a_kernel_runs_uncached_if_no_directory_is_writable(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    kernel = make_compiler({"contract"})(add_one)
    assert kernel(2) == 3
    assert kernel.stats.cache_path is None


def test_a_kernel_is_cached_if_a_directory_is_writable(monkeypatch, tmp_path):
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path))
    assert make_compiler({"contract"})(add_one)(2) == 3
    assert list(tmp_path.rglob("*.nbc"))
