"""How gradients are divided into buckets."""

from ringfuse._adapter.buckets import divide

KIB = 1 << 10


def test_a_tensor_that_fills_a_bucket_holds_up_only_what_is_not_worth_a_transfer():
    sizes = [4, 2000, 300, 300, 2000, 600, 600, 4]
    buckets = divide(sizes, lambda size: size * KIB, lambda _: None, 1000 * KIB)
    assert buckets == [[4, 2000], [300, 300], [2000], [600, 600], [4]]
