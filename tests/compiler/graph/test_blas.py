from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from neurun.compiler.graph.blas import numpy_settings


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}


def test_blas_has_one_thread_until_its_last_user_is_done():
    with threadpool_limits(2, "blas"):
        with numpy_settings():
            with numpy_settings():
                assert blas_threads() == {1}
            assert blas_threads() == {1}
        assert blas_threads() == {2}


def test_any_thread_can_pin_it_while_another_holds_a_limit():
    def pinned():
        with numpy_settings():
            return blas_threads()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        assert [pinned(), other.submit(pinned).result(), pinned()] == [{1}] * 3
        assert blas_threads() == {2}


def test_other_threads_can_set_their_own_limit_afterwards():
    def limited():
        with threadpool_limits(3, "blas"):
            return blas_threads()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        with numpy_settings():
            pass
        assert other.submit(limited).result() == {3}
