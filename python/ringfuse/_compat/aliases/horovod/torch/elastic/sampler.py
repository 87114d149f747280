from ringfuse.torch.elastic import ElasticSampler

__all__ = ["ElasticSampler"]
