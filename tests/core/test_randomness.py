import jax
import numpy as np
import pytest

from phasejax.core import randomness


@pytest.mark.parametrize("key", [jax.random.key(7), jax.random.PRNGKey(7), jax.random.key(7, impl="rbg")])
def test_the_draws_are_jaxs_own_for_every_kind_of_key(key):
    def data(keys):
        assert keys.dtype == key.dtype
        return jax.random.key_data(keys)

    np.testing.assert_array_equal(data(randomness.split(key, (3, 2))), data(jax.random.split(key, (3, 2))))
    np.testing.assert_array_equal(data(randomness.fold_in(key, 2**31)), data(jax.random.fold_in(key, 2**31)))
    for shape in ((), (0,), (5, 3)):
        ours, theirs = (jax.random.uniform(each, shape, np.float32) for each in (randomness.inline(key), key))
        np.testing.assert_array_equal(ours, theirs)
