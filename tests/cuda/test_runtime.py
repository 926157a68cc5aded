"""The graphs' memory pool, on a stand-in for torch's graphs."""

from unittest import mock

import torch

from rl4text.models.cuda import runtime


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        self._pool = pool or object()

    def capture_end(self):
        pass

    def pool(self):
        return self._pool

    def replay(self):
        return self._pool


def test_graphs_share_a_pool_that_ends_with_the_last_of_them_and_is_given_back_on_a_full_card(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock(CUDAGraph=Graph))
    cuda.mem_get_info.return_value = 70, 80
    pools = runtime._GraphPool()
    first, second = (pools.capture(lambda: None) for _ in range(2))
    pool = first()
    del first
    assert second() is pool is pools.capture(lambda: None)() and not cuda.empty_cache.called
    del second
    cuda.mem_get_info.return_value = 5, 80
    assert pools.capture(lambda: None)() is not pool and cuda.empty_cache.call_count == 1
