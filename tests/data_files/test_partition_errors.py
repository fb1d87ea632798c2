import pytest

from likewise.data.partitions.sources import translate_partition_errors
from likewise.errors import TooLargeError


def test_a_killed_worker_is_reported_as_too_large():
    distributed = pytest.importorskip("distributed")
    with pytest.raises(TooLargeError, match="smaller partitions"), translate_partition_errors():
        raise distributed.KilledWorker("task", None, 3)


def test_an_unrelated_error_of_the_same_name_propagates():
    error_type = type("KilledWorker", (Exception,), {})
    with pytest.raises(error_type), translate_partition_errors():
        raise error_type
