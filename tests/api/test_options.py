"""Which numbers an option takes."""

import numpy as np
import pytest

from minispec import ConfigError, SamplingParams
from minispec.config import ServerConfig


@pytest.mark.filterwarnings("error")
def test_numpys_numbers_become_pythons_without_a_warning():
    params = SamplingParams(top_p=np.float32(0.5), top_k=np.int64(3))
    assert repr((params.top_p, params.top_k)) == "(0.5, 3)"


@pytest.mark.parametrize(
    "value",
    [np.float32("inf"), float("nan"), 10**400, True, np.True_, "1"],
    ids=lambda value: repr(value)[:20],
)
def test_an_option_without_an_upper_bound_still_takes_only_finite_numbers(value):
    with pytest.raises(ConfigError, match="drain_timeout_s must be a (finite|valid) number"):
        ServerConfig(drain_timeout_s=value)
