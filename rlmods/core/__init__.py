"""What all layers share: the batch, its module base class, the sampler interface and the component protocols."""
