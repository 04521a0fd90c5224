"""The shared thread pool, and the products that it splits."""

import os
import threading

import numpy as np
import pytest
import threadpoolctl
from planted import make_views

import comodal
from comodal.compute.linalg import compute_gram, multiply
from comodal.compute.threads import get_thread_count, limit_blas_threads, map_in_threads


def get_blas_counts():
    return {info["num_threads"] for info in threadpoolctl.threadpool_info() if info["user_api"] == "blas"}


@pytest.fixture
def three_cores(monkeypatch):
    """A machine whose BLAS threadpoolctl cannot see."""
    select = threadpoolctl.ThreadpoolController.select
    monkeypatch.setattr(
        threadpoolctl.ThreadpoolController, "select", lambda self, **_: select(self, user_api="absent")
    )
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)


@pytest.mark.usefixtures("three_cores")
def test_an_undetected_blas_gets_a_thread_for_each_core():
    barrier = threading.Barrier(3, timeout=30)
    assert sorted(map_in_threads(lambda _: barrier.wait(), range(6))) == [0, 0, 1, 1, 2, 2]


def test_blas_has_one_thread_until_the_outermost_limit_ends():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = get_blas_counts()
        with limit_blas_threads():
            with limit_blas_threads():
                pass
            assert get_blas_counts() <= {1}
        assert get_blas_counts() == before
    assert get_thread_count() == 1


@pytest.mark.usefixtures("three_cores")
def test_nested_maps_keep_their_order_and_raise_their_errors():
    def list_multiples(factor):
        return list(map_in_threads(lambda value: value * factor, range(7)))

    assert list(map_in_threads(list_multiples, range(9))) == np.outer(range(9), range(7)).tolist()
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda value: 1 / (value - 4), range(9)))
    assert get_thread_count() == 1


@pytest.mark.usefixtures("three_cores")
def test_split_products_equal_numpys():
    left, right = np.random.default_rng(0).standard_normal((2, 1601, 400))
    with limit_blas_threads():
        np.testing.assert_allclose(multiply(left.T, right), left.T @ right, atol=1e-9)
        np.testing.assert_allclose(compute_gram(left), left.T @ left, atol=1e-9)


def test_a_fit_does_not_depend_on_the_thread_count(request):
    train, test = make_views(300, (20, 14), noise=2)
    with threadpoolctl.threadpool_limits(1, "blas"):
        expected = comodal.fit(train).transform("a", test["a"])
    request.getfixturevalue("three_cores")
    np.testing.assert_allclose(comodal.fit(train).transform("a", test["a"]), expected, atol=1e-3)
