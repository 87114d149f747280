"""How gradients are divided into buckets."""

from ringfuse._adapter.buckets import divide

KIB = 1 << 10


def test_a_tensor_that_fills_a_bucket_holds_up_only_what_is_not_worth_a_transfer():
    sizes = [4, 2000, 300, 300, 2000, 600, 600, 4]
    buckets = divide(sizes, lambda size: size * KIB, lambda _: None, 1000 * KIB)
    assert buckets == [[4, 2000], [300, 300], [2000], [600, 600], [4]]


def test_buckets_that_ramp_up_start_small_and_reach_the_limit():
    buckets = divide(range(60), lambda _: 1024 * KIB, lambda _: None, 20 << 20, ramps_up=True)
    assert list(map(len, buckets)) == [1, 3, 12, 20, 20, 4]
