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
